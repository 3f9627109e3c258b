"""Buffers are reused within a pass, never while anything can still see them, and never after it."""

import sys

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torch_backprop as tb
from tests.helpers import launches
from torch_backprop.kernels.cpu.runtime import allocation, pages
from torch_backprop.memory import pool

ELEMENTS = pool.SMALLEST_BYTES // 4
HOLDERS = {
    "view": lambda x: x[5:],
    "detached": torch.Tensor.detach,
    "storage": torch.Tensor.untyped_storage,
    "numpy": torch.Tensor.numpy,
    "dlpack": torch.utils.dlpack.to_dlpack,
    "lazy clone": torch._lazy_clone,
}


def test_a_free_buffer_is_reused():
    first, second = pool.in_forward_pass(
        lambda: [StorageWeakRef(allocation.dense(ELEMENTS).untyped_storage()) for _ in "ab"]
    )
    assert first == second
    assert first.expired()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_buffer_that_something_still_sees_is_not(holder):
    def forward():
        x = allocation.dense(ELEMENTS)
        address, held = x.data_ptr(), HOLDERS[holder](x)
        del x
        return held, allocation.dense(ELEMENTS).data_ptr() == address

    assert not pool.in_forward_pass(forward)[1]


def test_a_buffer_shared_with_another_process_is_not():
    def forward():
        allocation.dense(ELEMENTS).share_memory_()
        return allocation.dense(ELEMENTS)

    assert not pool.in_forward_pass(forward).is_shared()


def test_free_buffers_do_not_pile_up():
    def forward():
        for extra in range(20):
            allocation.dense(ELEMENTS + extra)
        return len(pool.current_pool().storages)

    assert pool.in_forward_pass(forward) == 1


def test_free_buffers_make_way_for_a_large_parameters_gradient():
    layer, x, idle = tb.nn.Linear(256, ELEMENTS // 128), torch.randn(256, 256), []
    y = layer(x)
    y.grad_fn.register_prehook(lambda _: idle.append(len(pool.current_pool().storages)))
    tb.nn.functional.tanh(tb.nn.functional.tanh(y)).sum().backward()
    assert idle == [1]  # dy itself


def test_a_tied_weights_gradients_add_up_in_place(always):
    weight = torch.randn(ELEMENTS // 64, 64, requires_grad=True)
    loss = tb.nn.functional.linear(tb.nn.functional.embedding(torch.arange(8), weight), weight).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    ops = {event.key for event in profile.key_averages()}
    assert "aten::add_" in ops
    assert "aten::add" not in ops


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_kept_after_backward(fails):
    x, storages = torch.randn(ELEMENTS, requires_grad=True), []
    hidden = x.sin()

    def note(gradient):
        storages.append(StorageWeakRef(gradient.untyped_storage()))
        if fails:
            raise KeyError

    hidden.register_hook(note)
    loss = tb.nn.functional.relu(hidden).sum()
    if fails:
        with pytest.raises(KeyError):
            loss.backward()
        torch.ones(1, requires_grad=True).sum().backward()  # the engine keeps a failed pass until the next
    else:
        loss.backward()
    assert storages[0].expired()


def test_residual_gradients_add_up_in_place_without_touching_each_other():
    def gradients(functional):
        torch.manual_seed(0)
        a, b = (torch.randn(4 * ELEMENTS, requires_grad=True) for _ in range(2))
        skip = a * 3
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            functional.relu(getattr(functional, "add", torch.add)(skip.sin(), skip)).sum().backward()
        functional.relu(getattr(functional, "add", torch.add)(b, copy := b.detach().requires_grad_())).sum().backward()
        b.grad.mul_(2)
        return [a.grad, b.grad, copy.grad], {event.key: event.count for event in profile.key_averages()}

    (got, counts), (want, _) = gradients(tb.nn.functional), gradients(torch.nn.functional)
    assert all(map(torch.equal, got, want))
    assert counts["aten::add_"] == 1


def test_the_gradients_of_a_tensor_used_twice_add_up_in_place():
    def gradient(functional):
        torch.manual_seed(0)
        x, kept = torch.randn(ELEMENTS, requires_grad=True), []
        hidden = functional.relu(x)
        first, second = functional.relu(hidden), functional.leaky_relu(hidden)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.backward([first, second], [x.detach()] * 2, retain_graph=True)
        second.grad_fn.register_hook(lambda gradients, _: kept.append(gradients[0]))
        torch.autograd.backward([first, second], [x.detach()] * 2)
        return [x.grad, *kept], {event.key for event in profile.key_averages()}

    (got, ops), (want, _) = gradient(tb.nn.functional), gradient(torch.nn.functional)
    assert all(map(torch.equal, got, want))
    assert "aten::add_" in ops
    assert "aten::add" not in ops


@pytest.mark.skipif(sys.platform != "linux", reason="needs madvise")
@pytest.mark.parametrize("holder", [*HOLDERS, None])
def test_only_a_buffer_that_nothing_sees_is_discarded(holder, monkeypatch):
    monkeypatch.setattr(pages, "has_own_mapping", lambda *_: True)
    with launches() as names:
        held = pool.in_forward_pass(
            lambda: HOLDERS.get(holder, lambda x: None)(allocation.dense(2 * ELEMENTS).fill_(1))
        )
    if holder is None:
        assert "runtime.pages.discard" in names
    else:
        read = {"dlpack": torch.from_dlpack, "storage": torch.empty(0).set_}.get(holder, torch.as_tensor)
        assert read(held).all()
