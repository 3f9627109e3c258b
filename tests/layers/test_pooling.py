"""Huge windows."""

import math

import pytest
import torch
from torch import nn

from tests.helpers import python, same_as_stock


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.MaxPool2d((16, 17), 3), (1, 2, 20, 21)),
        (nn.MaxPool1d(40_000, 9), (1, 1, 40_020)),
        (nn.MaxPool3d(7, 1), (1, 1, 8, 8, 8)),
    ],
)
def test_windows_too_wide_for_a_byte(pool, shape, policy):
    same_as_stock(pool, torch.arange(math.prod(shape)).float().view(shape))


def test_pooling_with_huge_windows_and_other_extremes_need_little_memory():
    calls = (
        "max_pool2d(x(1, 1, 1024",
        "avg_pool2d(x(1, 8, 512, 512), 9",
        "avg_pool1d(x(1, 1, 1 << 20",
        "dilation=999, groups",
        "mode='max'",
        "matmul(x(1024",
    )
    python("-m", "benchmarks.extremes", *calls, "--dtypes", "float32")
