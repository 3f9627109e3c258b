"""Pools in any number of dimensions, in either layout."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import assert_all_near, kernels, launches, run

pytestmark = pytest.mark.usefixtures("always")


@st.composite
def pools(draw):
    dims = draw(st.integers(1, 3))
    size = [draw(st.integers(4, 30 // dims)) for _ in range(dims)]
    taps = [draw(st.integers(1, 4)) for _ in range(dims)]
    options = (taps, [draw(st.integers(1, 3)) for _ in taps], [draw(st.integers(0, each // 2)) for each in taps])
    name, args = draw(
        st.sampled_from(
            [
                ("MaxPool", (*options, 1, False, draw(st.booleans()))),
                ("AvgPool", (*options, draw(st.booleans()), draw(st.booleans()))),
                ("AdaptiveAvgPool", ([draw(st.integers(2, 9)) for _ in taps],)),
            ]
        )
    )
    x = torch.randn(draw(st.integers(1, 3)), *size, draw(st.integers(1, 35))).movedim(-1, 1)
    return getattr(torch.nn, f"{name}{dims}d")(*args), x.contiguous() if draw(st.booleans()) else x


@given(pools(), st.booleans())
def test_pooling(pool_and_input, awkward):
    pool, x = pool_and_input
    if awkward:  # ties, NaNs and windows of nothing but -inf
        x = x.round().masked_fill(x > 1.5, math.nan).masked_fill(x < 0, -math.inf)
    want = run(pool, x.requires_grad_(), ours=False)
    with launches() as names:
        assert_all_near(run(tb.convert(pool), x, ours=True), want)
    assert sum(name.startswith(("pooling", "resampling")) for name in names) == 2
    with kernels("never"):
        assert_all_near(run(pool, x, ours=True), want)
