"""A replay of several ops is one kernel from its second time on, and gives the bits that the forward pass had."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, launches
from torch_backprop.kernels import chains
from torch_backprop.layers.activations import relu


@pytest.fixture(autouse=True)
def _nothing_seen(monkeypatch):
    monkeypatch.setattr(chains, "_known", {})


def replayed(middle, dtype=torch.float32, form=torch.contiguous_format):
    """A function that runs a step. It returns what forward made, what backward got for it, and the kernels that ran."""
    x = torch.randn(8, 12, 27, 27).to(dtype, memory_format=form)
    layers = {"first": nn.Conv2d(12, 12, 1), "norm": nn.BatchNorm2d(12), "other": nn.GroupNorm(3, 12)}
    made = []

    def forward(m, x):
        h = m.first(x)
        y = middle(m.norm(h), m.other(h))
        made[:] = [y.detach().clone()]
        return m.last(y)

    model = tb.convert(Call(forward, **layers, last=nn.Conv2d(12, 1, 1)).to(dtype))
    for parameter in model.parameters():
        nn.init.normal_(parameter)

    def step():
        y = model(x)
        with launches() as names:
            again = y.grad_fn.saved_tensors[0]
        return made[0], again, names

    return step


def residual(a, b):
    return F.relu(F.dropout(F.silu(a) * 0.3, 0.2) + b)


@pytest.mark.parametrize(
    ("dtype", "form"), [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)]
)
def test_one_kernel_gives_the_bits_of_many(dtype, form):
    step = replayed(residual, dtype, form)
    (made, again, first), (made_later, again_later, later) = step(), step()
    assert torch.equal(made, again)
    assert torch.equal(made_later, again_later)
    assert len(first) > 4
    assert len(later) == 1


def test_what_cannot_join_is_replayed_first_and_written_over():
    step = replayed(lambda a, b: F.relu(torch.cat([a, b], 1)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Conv2d, "forward", lambda m, x: F.conv2d(x, m.weight.repeat(1, x.shape[1] // 12, 1, 1)))
        for _ in range(3):
            made, again, names = step()
            assert torch.equal(made, again)
    assert len(names) == 3
    assert [known.out for known in chains._known.values() if known.out is not None] == [0]


@pytest.mark.parametrize(
    ("middle", "dtype"), [(lambda a, b: a.add(b, alpha=0.3), torch.float32), (lambda a, _: a + 0.7, torch.bfloat16)]
)
def test_a_sum_that_would_round_otherwise_stays_pytorchs(middle, dtype):
    step = replayed(middle, dtype)
    for _ in range(3):
        made, again, names = step()
        assert torch.equal(made, again)
        assert not any("add" in name for name in names)


def test_an_edit_reaches_a_chain_that_is_compiled(monkeypatch):
    step = replayed(lambda a, _: F.relu(a))
    step(), step()
    monkeypatch.setattr(relu.relu, "function", lambda x: (torch.where(x <= 1, 0.0, x), x <= 1))
    for _ in range(2):
        made, again, names = step()
        assert torch.equal(made, again)
    assert len(names) == 1
    assert again[again != 0].min() > 1
