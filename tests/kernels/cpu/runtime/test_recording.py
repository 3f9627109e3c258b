"""A call that repeats an earlier one's shapes skips the kernel's Python code, and nothing else about it changes."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_backprop as tb
from tests.helpers import assert_all_near, assert_near, launches, run
from torch_backprop.kernels.cpu.convolution.im2col import plan as im2col
from torch_backprop.kernels.cpu.runtime import recording
from torch_backprop.layers import linear

pytestmark = pytest.mark.usefixtures("always")
conv2d = tb.nn.functional.conv2d


def test_a_repeat_skips_the_planning_and_reads_the_new_tensors():
    with mock.patch.object(im2col, "convolve", wraps=im2col.convolve) as planning, launches() as names:
        results = []
        for offset in range(3):
            x, weight = torch.randn(5, 3, 11, 43)[offset : offset + 2], torch.randn(4, 3, 2, 2)
            results.append((conv2d(x, weight), F.conv2d(x, weight)))
    assert planning.call_count == 1
    assert names.count("convolution.im2col.loops.convolve") == 3
    assert_all_near(*zip(*results, strict=True))


def test_a_first_call_with_one_tensor_twice_does_not_confuse_the_next():
    a, b = torch.randn(23, 23), torch.randn(23, 23)
    for left, right in ((a, a), (a, b), (b, a), (b, b)):
        with launches() as names:
            assert_near(linear.product(left, right), left @ right)
        assert names == ["matmul.gemm.product"]


def test_a_temporary_is_never_taken_for_a_result_that_gets_its_address():
    """The scalar loss is allocated once the contiguous copy of the logits has been freed."""
    losses, sizes = [], random.Random(1)
    with launches() as names:
        for _ in range(1500):
            shape = sizes.randint(2, 8), sizes.randint(2, 32), sizes.choice([10, 21, 65])
            logits, labels = torch.randn(shape).transpose(1, 2), torch.randint(shape[2], shape[:2])
            losses.append((tb.nn.functional.cross_entropy(logits, labels), F.cross_entropy(logits, labels)))
    assert names.count("cross_entropy.losses") == 1500
    assert_all_near(*zip(*losses, strict=True))


def test_a_launch_on_a_tensor_that_the_tape_does_not_know_is_not_repeated():
    x, result, tape = torch.ones(4), torch.ones(4), recording.Tape()
    tape.allocations.append(result)
    tape.launches.append((mock.Mock(), {1: x, 5: result}))
    assert recording.recording_of(tape, [x], result)
    tape.launches.append((mock.Mock(), {1: result[:]}))  # the same address
    assert recording.recording_of(tape, [x], result) is None


def test_a_copy_that_the_kernel_needs_is_made_each_time():
    weight = torch.randn(4, 3, 2, 2)
    for _ in range(3):
        x = torch.randn(2, 3, 9, 14)[..., ::2]
        with launches() as names:
            assert_near(conv2d(x, weight), F.conv2d(x, weight))
        assert names


@pytest.mark.parametrize("order", [(1, 0, 1), (0, 1, 0)])
def test_declining_depends_on_each_calls_values(order):
    for infinite in order:
        x, weight = torch.randn(2, 3, 9 + order[0], 9), torch.randn(4, 3, 3, 3)
        x[0, 0, 0, 0] = torch.inf if infinite else 1
        with launches() as names:
            assert_near(conv2d(x, weight), F.conv2d(x, weight))
        assert names


def test_running_averages_move_on_every_call_and_spare_a_lazy_copy():
    ours, stock = tb.nn.BatchNorm2d(5), torch.nn.BatchNorm2d(5)
    for _ in range(3):
        x, before, values = torch.randn(3, 5, 4, 4), torch._lazy_clone(ours.running_mean), ours.running_mean.clone()
        assert_all_near(run(ours, x.requires_grad_(), ours=True), run(stock, x, ours=False))
        assert torch.equal(before, values)
