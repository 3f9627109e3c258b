"""A call that repeats an earlier one's shapes skips the kernel's Python code, and nothing else about it changes."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_backprop as tb
from tests.helpers import assert_all_near, assert_near, run
from torch_backprop.kernels import planar
from torch_backprop.layers import linear

pytestmark = pytest.mark.usefixtures("always")
conv2d = tb.nn.functional.conv2d


def test_a_repeat_skips_the_planning_and_reads_the_new_tensors():
    with mock.patch.object(planar, "convolve", wraps=planar.convolve) as planning:
        results = []
        for offset in range(3):
            x, weight = torch.randn(5, 3, 11, 13)[offset : offset + 2], torch.randn(4, 3, 2, 2)
            results.append((conv2d(x, weight), F.conv2d(x, weight)))
    assert planning.call_count <= 1
    assert_all_near(*zip(*results, strict=True))


def test_a_first_call_with_one_tensor_twice_does_not_confuse_the_next():
    a, b = torch.randn(23, 23), torch.randn(23, 23)
    for left, right in ((a, a), (a, b), (b, a), (b, b)):
        assert_near(linear.product(left, right), left @ right)


def test_a_copy_that_the_kernel_needs_is_made_each_time():
    weight = torch.randn(4, 3, 2, 2)
    for _ in range(3):
        x = torch.randn(2, 3, 9, 14)[..., ::2]
        assert_near(conv2d(x, weight), F.conv2d(x, weight))


@pytest.mark.parametrize("order", [(1, 0, 1), (0, 1, 0)])
def test_declining_depends_on_each_calls_values(order):
    for infinite in order:
        x, weight = torch.randn(2, 3, 9 + order[0], 9), torch.randn(4, 3, 3, 3)
        x[0, 0, 0, 0] = torch.inf if infinite else 1
        assert_near(conv2d(x, weight), F.conv2d(x, weight))


def test_running_averages_move_on_every_call_and_spare_a_lazy_copy():
    ours, stock = tb.nn.BatchNorm2d(5), torch.nn.BatchNorm2d(5)
    for _ in range(3):
        x, before, values = torch.randn(3, 5, 4, 4), torch._lazy_clone(ours.running_mean), ours.running_mean.clone()
        assert_all_near(run(ours, x.requires_grad_(), ours=True), run(stock, x, ours=False))
        assert torch.equal(before, values)
