"""The time loops, on packed batches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import Call, assert_all_near
from tests.kernels.helpers import channels, on_both_paths

pytestmark = pytest.mark.usefixtures("always")


@given(
    st.sampled_from(["RNN", "LSTM", "GRU"]),
    channels,
    st.lists(st.integers(1, 6), min_size=1, max_size=15),
    st.booleans(),
)
def test_recurrent(name, hidden, lengths, bias):
    def forward(model, x):
        y, last = model.layer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return y.data, last

    module = Call(forward, layer=getattr(tb.nn, name)(5, hidden + 2, 2, bias=bias, bidirectional=True, dropout=0.2))
    got, want, names = on_both_paths(module, torch.randn(6, len(lengths), 5, requires_grad=True))
    assert {"recurrent.forward", "recurrent.states", "recurrent.backward"} <= names
    assert_all_near(got, want)
