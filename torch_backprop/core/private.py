"""Every private PyTorch name that the library uses. `tests/core/test_private.py` checks the subtler assumptions.

Those that every op calls are bound directly, which spares a Python call.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

_C: Any = torch._C

_PRE_DISPATCH = _C.DispatchKey.PreDispatch

MISSING: list[str] = []
"""Names that only the kernels and replay need, and that this PyTorch lacks. Both are then off."""


def _optional(name: str) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        MISSING.append(f"torch.{name}")
        return None


EXTENSION_PATH: str = _C.__file__

# Stand-ins for ordinary tensors that PyTorch's own tracers make.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)


def overrides_operators(kind: type[Tensor]) -> bool:
    """Does this Tensor subclass give PyTorch's functions a meaning of its own?"""
    return (
        kind.__torch_function__ is not _C._disabled_torch_function_impl
        or kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl
    )


def transforms_active() -> bool:
    """Is a torch.func transform or forward-mode differentiation running?"""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def forward_mode_depth() -> int:
    """How many `jvp` transforms enclose this call."""
    return sum(level.key() == _C._functorch.TransformType.Jvp for level in _C._functorch.get_interpreter_stack() or ())


def tracer_active() -> bool:
    """Is torch.jit.trace or a dispatch mode (make_fx, fake tensors, FLOP counters) watching the ops?"""
    return (
        _C._len_torch_dispatch_stack() > 0
        or _C._is_tracing()
        or bool(_C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )


_WATCHERS = (
    _C._are_functorch_transforms_active,
    _C._len_torch_dispatch_stack,
    _C._is_tracing,
    functools.partial(_C._dispatch_tls_is_dispatch_key_included, _PRE_DISPATCH),
)


def watched() -> bool:
    """`transforms_active() or tracer_active()`."""
    return any(map(operator.call, _WATCHERS)) or forward_ad._current_level >= 0


def dispatch_keys(tensor: Tensor) -> int:
    """They tell its device, its layout and every kind of wrapping."""
    return _C._dispatch_keys(tensor).raw_repr()


def has_own_memory(tensor: Tensor) -> bool:
    """False for the wrappers of vmap and functionalisation and for symbolic zeros, which look like plain tensors."""
    return _C._has_storage(tensor) and not (tensor._is_zerotensor() or torch._is_functional_tensor(tensor))


def autocast_active() -> bool:
    """On any device. PyTorch's own test leaves out MPS."""
    return _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def has_autocast_rule(operator: str, device: str) -> bool:
    """PyTorch's lists differ between devices and between its versions."""
    return _C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", f"Autocast{device.upper()}")


pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack


def innermost_function_mode() -> object:
    depth = _C._len_torch_function_stack()
    return _C._get_function_stack_at(depth - 1) if depth else None


function_mode_count: Callable[[], int] = _C._len_torch_function_stack


def function_modes() -> list[object]:
    return [_C._get_function_stack_at(depth) for depth in range(_C._len_torch_function_stack())]


def recording_a_graph() -> bool:
    """Is torch.jit.trace or make_fx turning the ops into a graph, which will have no custom backward in it?"""
    proxies = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None
    return proxies or _C._is_tracing() or bool(_C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))


def exporting() -> bool:
    """In the versions that have this flag, `is_exporting` may say so under torch.compile too."""
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())


jit_tracing: Callable[[], bool] = _C._is_tracing


def module_is_traced() -> bool:
    """Is torch.export, torch.jit.trace or torch.fx running?"""
    return exporting() if torch.compiler.is_compiling() else jit_tracing() or is_fx_symbolic_tracing()


def inside_function_forward() -> bool:
    """True in the `forward` of an autograd Function, and also in inference mode."""
    return not _C._is_fwd_grad_enabled()


def saved_tensor_hooks_installed() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def innermost_pack_hook() -> object:
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


saved_tensor_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
push_saved_tensor_hooks: Callable[[Any, Any], None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks


def stored_tensors(node: Node) -> list[Tensor]:
    """The tensors that a graph node holds as they are, and not through hooks. Asking is possible only once."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor.detach())
        return found[-1]

    for name in dir(node):
        if name.startswith("_raw_saved_"):
            saved = getattr(node, name)
            for slot in saved if isinstance(saved, (tuple, list)) else (saved,):
                with contextlib.suppress(RuntimeError):  # it is None, or has hooks already
                    slot.register_hooks(note, lambda tensor: tensor)
    tensors, found = found, []  # the node keeps `note` alive
    return tensors


def hook_first_saved(node: Any, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
    """Give hooks to the first tensor that a Function saved, unless it has some, or backward has freed it."""
    with contextlib.suppress(RuntimeError):
        node._raw_saved_tensors[0].register_hooks(pack, unpack)


def mutates_arguments(function: Any) -> bool:
    """Is this an operator of `torch.ops` that may write to some argument?"""
    if isinstance(function, torch._ops.OpOverloadPacket):
        schemas = function._schemas.values()
        return any(arg.is_write and not arg.is_out for schema in schemas for arg in schema.arguments)
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


CONTEXT: Any = _C._FunctionBase  # what every Function's context derives from


def context_class(function: Any) -> Any:
    """The class of the contexts, and so of the graph nodes, that autograd makes for this Function."""
    return function._backward_cls


def watch_start(node: Node, hook: Callable[..., None]) -> None:
    """Give the node a prehook that will not look at the gradients, and so need not keep ours from fusing."""
    (CONTEXT if isinstance(node, CONTEXT) else type(node)).register_prehook(node, hook)


def function_of(node: Node) -> type | None:
    """The autograd Function behind a graph node, or None for PyTorch's built-in ops."""
    return getattr(node, "_forward_cls", None)


version: Callable[[Tensor], int] = operator.attrgetter("_version")

# The tensor that this one is a view of.
base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def past_its_hooks(x: Tensor) -> Tensor:
    """`x`, as an op in place reads it. A view's gradient goes straight to the base, past the hooks of every view."""
    root = x._base
    if root is None or watched() or not (root.dtype is x.dtype and x.requires_grad and root.requires_grad):
        return x
    if x.is_neg() or root.untyped_storage() is not x.untyped_storage():  # `.data` may have been swapped
        return x
    return root.as_strided(x.shape, x.stride(), x.storage_offset())


def clamp_passes_at_its_bound() -> bool:
    """This depends on PyTorch's version. The node is called directly, because the engine would start its threads."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        return bool(x.clamp_min(0).grad_fn(torch.ones_like(x)))  # type: ignore[misc, operator]


_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def unsafe_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view that autograd takes for a new tensor."""
    return _UNSAFE_VIEW(tensor, shape)


def aten(name: str) -> Callable[..., Any]:
    """One of PyTorch's operators, such as a pool's backward, which has no public function."""
    return getattr(torch.ops.aten, name)


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, on the oneDNN that ships inside PyTorch."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def current_stream(gpu: int) -> int:
    """The public function takes twenty times as long."""
    return _C._cuda_getCurrentRawStream(gpu)


def map_tensors(function: Any, values: Any, kind: type = Tensor) -> Any:
    """Apply a function to the tensors in any nesting of containers."""
    return torch.utils._pytree.tree_map_only(kind, function, values)


def tensor_leaves(values: Any) -> list[Tensor]:
    """The tensors that `map_tensors` meets, in its order."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def has_children(module: torch.nn.Module) -> bool:
    return bool(module._modules)


REPLICATE = "_replicate_for_data_parallel"


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(type(module), REPLICATE)(module)


def hook_count(module: torch.nn.Module) -> int:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return sum(map(len, tables))


def has_values(gradient: Tensor) -> bool:
    """False for the batched gradients of vmap and `is_grads_batched`."""
    return gradient.layout is not torch.strided or _C._has_storage(gradient)


no_function_modes: Callable[[], Any] = _C.DisableTorchFunction


BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm

# Where a module keeps its own parameters and buffers.
TENSOR_TABLES = ("_parameters", "_buffers")


profiling: Callable[[], bool] = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")

# A context that torch.profiler shows under this name.
profiler_range: Callable[[str], Any] = _optional("_C._profiler._RecordFunctionFast")

# `torch.empty_strided` on the CPU, without the dispatcher: (shape, strides, dtype), where the first two are tuples.
empty_strided: Callable[..., Tensor] = _optional("_C._dynamo.guards._empty_strided_cpu")


storage_handle: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")

# The same for a tensor's storage, which Python then has still not seen.
storage_handle_of: Callable[[Tensor], int] = _optional("_C._storage_address")

_lazy_clone: Callable[[Tensor], Tensor] = _optional("_lazy_clone")


def move_to_new_storage(tensor: Tensor) -> None:
    """Give the tensor's memory to a storage that Python has not seen. Nothing else may refer to the old one."""
    try:
        tensor.data = _lazy_clone(tensor)
    finally:
        tensor.data_ptr()  # the last owner of shared memory takes it over, with no copy, and loses the mark


# From a storage's handle: one for the Python object, and one for each tensor that lies in the storage.
storage_users: Callable[[int], int] = _optional("_C._storage_Use_Count")

_TensorGuards = _optional("_C._dynamo.guards.TensorGuards")


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One call that asks whether other tensors are like these in all but their values, and are all different."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# The references to a tensor that C++ holds.
tensor_users: Callable[[Tensor], int] = _optional("Tensor._use_count")

# Is the running pass a plain `backward()`, with no `inputs`, and so not `autograd.grad` either?
captures_no_gradient: Callable[[], bool] = _optional("autograd._is_checkpoint_valid")

NO_TORCH_FUNCTION = _C._disabled_torch_function_impl

# The methods by which a hook reaches a Function's node: a tensor's hooks, and the node's own.
HOOK_METHODS = ("_register_hook_dict", "register_hook", "register_prehook")

_CPU = torch.device("cpu")


def wrapper_tensor(kind: Any, layout: tuple[Any, Any], dtype: torch.dtype) -> Any:
    """An instance of a subclass, on the CPU, that has no memory."""
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=dtype, device=_CPU)


# -1 outside a backward pass.
backward_pass_number: Callable[[], int] = _optional("_C._current_graph_task_id")


# Will the running backward pass leave its graph whole?
keeps_graph: Callable[[], bool] = _optional("_C._autograd._get_current_graph_task_keep_graph")


def call_after_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def environment_reader(name: str) -> Callable[[], bytes | str | None]:
    """`os.environ.get` is slow for a name that is not set: it raises and catches two exceptions."""
    environment: Any = os.environ
    return functools.partial(environment._data.get, environment.encodekey(name))


# Not None while torch.compile is looking at each new frame, as it also does after a graph break.
compiler_callback: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback

COMPILER_ENTRANCE = "torch._dynamo.eval_frame"


def never_compile_alone(code: CodeType) -> None:
    """torch.compile may still trace through this code, and compile what it calls."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    )


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    return type(module).__module__ == COMPILER_ENTRANCE
