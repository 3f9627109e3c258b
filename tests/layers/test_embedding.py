"""Sparse and renormalised tables."""

import copy

import torch
from torch import nn

import torch_backprop as tb
from tests.helpers import assert_all_near, run


def test_embeddings_that_are_sparse_or_renormalised():
    ids = torch.tensor([[0, 2, 2], [6, 2, 0]])
    for layer in (
        nn.Embedding(7, 5, 2, sparse=True),
        nn.EmbeddingBag(7, 5, sparse=True),
        nn.Embedding(7, 5, max_norm=0.5),
    ):
        ours = tb.convert(copy.deepcopy(layer))
        got, want = run(ours, ids.int(), ours=True), run(layer, ids.int(), ours=False)
        assert got[1].layout == want[1].layout
        assert_all_near([*got, ours.weight], [*want, layer.weight])
