"""PyTorch's pools, at options that the cases lack."""

from unittest import mock

import pytest
import torch

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, kernels, run
from torch_backprop.core import private


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)])
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("avg_pool1d", (2, 2, 9000), (101, 7, 50, True, False)),
        ("avg_pool2d", (2, 2, 90, 95), ((9, 4), 3, (4, 0), True, True, 5)),
        ("avg_pool3d", (1, 2, 21, 22, 23), (5, 2, 2)),
        ("adaptive_avg_pool1d", (2, 2, 9000), (7,)),
        ("adaptive_avg_pool3d", (1, 2, 21, 22, 23), ((3, 30, 4),)),
        ("max_pool1d", (2, 2, 9000), (301, 7, 50, 2, True)),
        ("max_pool2d", (2, 2, 90, 95), ((9, 4), 3, (4, 1), (2, 3), True)),
        ("adaptive_max_pool3d", (1, 2, 21, 22, 23), ((3, 30, 4),)),
    ],
)
def test_pytorchs_pools_stand_in_for_the_formulas_where_no_kernel_runs(name, shape, options, layout):
    pool = Call(lambda _, x: getattr(tb.nn.functional, name)(x, *options))
    x = layout(torch.randn(shape, dtype=torch.float64).mul(4).round()).requires_grad_()
    with mock.patch.object(private, "aten", wraps=private.aten) as aten:
        got = run(pool, x, ours=True)
    with kernels("never"):
        want = run(pool, x, ours=True)
    assert aten.called
    assert got[0].stride() == want[0].stride()
    assert_all_near(got, want)
