"""Buffers are reused within a pass, never while anything can still see them, and never after it."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torch_backprop as tb
from torch_backprop.core import private, recycling
from torch_backprop.kernels import memory

ELEMENTS = recycling.SMALLEST_BYTES // 4
HOLDERS = {
    "view": lambda x: x[5:],
    "detached": torch.Tensor.detach,
    "storage": torch.Tensor.untyped_storage,
    "numpy": torch.Tensor.numpy,
    "dlpack": torch.utils.dlpack.to_dlpack,
    "lazy clone": torch._lazy_clone,
}


def test_a_free_buffer_is_reused():
    with recycling.forward_pass():
        first = StorageWeakRef(memory.dense(ELEMENTS).untyped_storage())
        assert first == StorageWeakRef(memory.dense(ELEMENTS).untyped_storage())
    assert first.expired()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_buffer_that_something_still_sees_is_not(holder):
    with recycling.forward_pass():
        x = memory.dense(ELEMENTS)
        address, held = private.storage_address(x), HOLDERS[holder](x)
        del x
        assert private.storage_address(memory.dense(ELEMENTS)) != address
        del held


def test_a_buffer_shared_with_another_process_is_not():
    with recycling.forward_pass():
        memory.dense(ELEMENTS).share_memory_()
        assert not memory.dense(ELEMENTS).is_shared()


def test_free_buffers_do_not_pile_up():
    with recycling.forward_pass():
        for extra in range(20):
            memory.dense(ELEMENTS + extra)
        assert len(recycling.current_bin().storages) == 1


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
