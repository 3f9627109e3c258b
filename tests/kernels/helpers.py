"""Awkward shapes for kernels, and the float64 results to compare them with."""

import torch
from hypothesis import strategies as st

from tests.helpers import kernels, launches, run

formats = st.sampled_from([torch.contiguous_format, torch.channels_last])
channels = st.one_of(st.integers(1, 20), st.sampled_from([31, 33, 48, 65, 130]))


def in_float64(*args):
    return [arg.double() if torch.is_tensor(arg) else arg for arg in args]


@st.composite
def permuted(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 16, 37]), min_size=1, max_size=4))
    order = draw(st.permutations(range(len(shape))))
    return torch.randn(shape).permute(order)


def on_both_paths(module, *inputs):
    """The kernels' results and names, and the formulas' results in float64."""
    with launches() as names:
        torch.manual_seed(0)
        got = run(module, *inputs, ours=True)
    with kernels("never"):
        torch.manual_seed(0)
        want = run(module.double(), *[x.double() if x.is_floating_point() else x for x in inputs], ours=True)
    return got, want, set(names)
