"""What the library assumes of PyTorch's private names. A new PyTorch that changes one fails here first."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.helpers import ROOT, python
from torch_backprop.core import private


@pytest.mark.parametrize(
    "write",
    [torch.Tensor.zero_, lambda x: x.data.add_(1), lambda x: x[1:].neg_(), torch.Tensor.numpy, torch.Tensor.data_ptr],
)
def test_any_write_access_clears_the_mark_and_spares_the_clone(write):
    x = torch.ones(5)
    clone = private.lazy_clone(x)
    assert private.storage_address(x) == private.storage_address(clone)
    assert private.is_copy_on_write(x)
    write(x)
    assert not private.is_copy_on_write(x)
    assert clone.tolist() == [1] * 5


def test_a_mark_alone_costs_no_copy():
    x = torch.ones(5)
    address = x.data_ptr()
    private.lazy_clone(x)
    assert x.add_(1).data_ptr() == address


def test_numpy_makes_a_storage_unresizable():
    x = torch.ones(5)
    x.numpy()
    assert not x.untyped_storage().resizable()


def test_contexts_are_detected():
    x = torch.ones(2, requires_grad=True)
    contexts = [
        (private.transforms_active, lambda f: torch.func.vmap(f)(x)),
        (private.forward_mode_depth, lambda f: torch.func.jvp(f, (x,), (x,))),
        (private.tracer_active, lambda f: make_fx(f)(x)),
        (private.tracer_active, lambda f: make_fx(f, pre_dispatch=True)(x)),
        (private.autocast_active, lambda f: torch.autocast("cpu")(f)(x)),
        (private.saved_tensor_hooks_installed, lambda f: checkpoint(f, x, use_reentrant=False)),
        (private.inside_function_forward, lambda f: checkpoint(f, x, use_reentrant=True)),
        (lambda: not private.saved_tensor_hooks_allowed(), lambda f: torch.func.grad(f)(x)),
    ]
    for detect, enter in contexts:
        assert detected(detect, enter) == [True]
        assert not detect()


def detected(detect, enter):
    seen = []
    enter(lambda x: seen.append(bool(detect())) or x.sum())
    return seen


def test_batched_gradients_have_no_memory_of_their_own():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda dy: seen.append(private.has_own_memory(dy)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False]
    assert private.has_own_memory(x)


def test_stored_tensors_and_reshaped():
    x = torch.ones(2, 3, requires_grad=True)
    y = x.sin()
    assert [each.is_set_to(x) for each in private.stored_tensors(y.grad_fn)] == [True]
    assert private.base(private.reshaped(torch.ones(6), (2, 3))) is None


def test_empty_strided_ignores_the_default_device_and_follows_inference_mode():
    with torch.device("meta"), torch.inference_mode():
        x = private.empty_strided((2, 3), (1, 2), torch.bfloat16)
    assert (x.is_cpu, x.is_inference(), x.stride(), x.dtype) == (True, True, (1, 2), torch.bfloat16)
    assert x.untyped_storage().resizable()


def test_private_names_stay_in_one_file():
    for path in (ROOT / "torch_backprop").rglob("*.py"):
        if path.name != "private.py":
            assert not re.findall(r"torch(?:\.\w+)*\._[a-zA-Z]\w*", path.read_text()), path


def test_importing_loads_no_heavy_library():
    heavy = ["numba", "tensorboard", "torchvision", "sklearn", "matplotlib", "torch._dynamo", "sympy"]
    python("-c", f"import sys, torch_backprop; loaded = set({heavy}) & set(sys.modules); assert not loaded, loaded")
