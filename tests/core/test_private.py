"""What the library assumes of PyTorch's private names. A new PyTorch that changes one fails here first."""

import re

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tests.helpers import ROOT, python
from torch_backprop.core import private


def test_every_name_is_there():
    assert private.MISSING == []


def test_moving_to_a_new_storage_copies_nothing_and_leaves_no_mark():
    x = torch.ones(5)
    address, old = x.data_ptr(), StorageWeakRef(x.untyped_storage())
    assert private.storage_handle_of(x) == private.storage_handle(x.untyped_storage())
    private.move_to_new_storage(x)
    assert old.expired()
    assert private.storage_users(private.storage_handle_of(x)) == 1
    assert not torch._C._is_cow_tensor(x)
    assert (x.data_ptr(), x.resize_(9)[:5].tolist()) == (address, [1] * 5)


def test_operators_that_write_are_known():
    aten = torch.ops.aten
    assert all(map(private.mutates_arguments, (aten.add_, aten.add_.Tensor, aten.add.out)))
    assert not any(map(private.mutates_arguments, (aten.add, aten.add.Tensor, torch.add)))


def test_the_side_that_a_clamp_takes():
    x = torch.zeros((), requires_grad=True)
    assert private.clamp_passes_at_its_bound() == bool(torch.autograd.grad(x.clamp_min(0), x)[0])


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
    assert private.base(private.unsafe_view(torch.ones(6), (2, 3))) is None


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


def test_a_guard_notices_all_but_the_values():
    x = torch.ones(3, 3)
    guard = private.guard_for([x])
    assert guard(torch.zeros(3, 3))
    others = x.T, x[:2], x.double(), x.to("meta"), x.to_sparse(), torch._neg_view(x), torch.nn.Parameter(x, False)
    assert not any(map(guard, (*others, x.clone().requires_grad_(), torch._efficientzerotensor(3, 3))))
