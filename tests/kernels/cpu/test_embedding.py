"""Bags of embeddings."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_backprop as tb
from tests.helpers import assert_all_near
from tests.kernels.helpers import channels, on_both_paths

pytestmark = pytest.mark.usefixtures("always")


@given(channels, st.lists(st.integers(0, 5), min_size=1, max_size=9), st.sampled_from(["sum", "mean"]))
def test_embedding_bags(width, sizes, mode):
    ids, starts = torch.randint(6, (sum(sizes) + 1,)), torch.tensor([0, *sizes]).cumsum(0)
    got, want, names = on_both_paths(tb.nn.EmbeddingBag(6, width, mode=mode, padding_idx=2), ids, starts)
    assert "embedding.add_rows" in names
    assert_all_near(got, want)
