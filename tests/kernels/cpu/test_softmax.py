"""Softmax along any dimension, and the losses that share its loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import assert_all_near
from tests.kernels.helpers import on_both_paths, permuted

pytestmark = pytest.mark.usefixtures("always")


@given(permuted(), st.data(), st.sampled_from(["Softmax", "LogSoftmax"]))
def test_softmax(x, data, name):
    layer = getattr(tb.nn, name)(data.draw(st.integers(0, x.dim() - 1)))
    got, want, names = on_both_paths(layer, x.requires_grad_())
    assert {"softmax.forward", "softmax.backward"} <= names
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-5, atol=1e-5)  # some lines' gradients are 0


@given(
    st.lists(st.sampled_from([3, 16, 37]), min_size=2, max_size=3),
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
    st.sampled_from([None, 0.0, 0.2]),
)
def test_losses_over_labels(shape, reduction, weighted, smoothing):
    x, labels = torch.randn(shape, requires_grad=True), torch.randint(shape[1], (shape[0], *shape[2:]))
    labels.view(-1)[1::3] = -100
    options = {"weight": torch.rand(shape[1]) if weighted else None, "reduction": reduction}
    loss = (
        tb.nn.NLLLoss(**options) if smoothing is None else tb.nn.CrossEntropyLoss(**options, label_smoothing=smoothing)
    )
    got, want, names = on_both_paths(loss, x, labels)
    assert {"cross_entropy.losses", "cross_entropy.backward"} <= names
    assert_all_near(got, want)


def test_labels_that_go_bad_before_backward_reach_no_kernel():
    x, labels = torch.randn(20, 5, requires_grad=True), torch.zeros(20, dtype=torch.int64)
    loss = tb.nn.functional.cross_entropy(x, labels)
    labels.data[3] = 99
    with pytest.raises(RuntimeError, match="out of bounds"):
        loss.backward()
