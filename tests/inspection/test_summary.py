import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import Call
from torch_backprop.inspection import timing
from torch_backprop.kernels import calibration
from torch_backprop.layers import linear


def cnn():
    layers = (
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(2048, 2),
    )
    return nn.Sequential(*layers)


def test_rows_give_shape_owner_and_bytes(device, always):
    table = tb.summary(tb.convert(cnn()).to(device), torch.randn(8, 3, 16, 16, device=device))
    activation = 8 * 8 * 16 * 16 * 4
    assert [row.backward for row in table.rows] == ["ours"] * 4 + ["view", "ours"]
    assert [row.shape for row in table.rows[3:]] == [(8, 8, 16, 16), (8, 2048), (8, 2)]
    assert [round(row.held / activation, 2) for row in table.rows] == [0, 1, 0.03, 0.03, 0, 0]
    assert [round(row.stock_held / activation) for row in table.rows[:3]] == [0, 1, 1]
    assert "2 (ReLU)" in str(table)
    assert f"({table.held / table.stock_held:.2f} of stock)" in str(table)


def test_a_stock_model_holds_what_saved_tensor_hooks_count():
    model, x, storages = cnn(), torch.randn(8, 3, 16, 16), {}

    def count(tensor):
        storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    table = tb.summary(model, x)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(x)
    for given in (x, *model.parameters(), *model.buffers()):
        storages.pop(given.untyped_storage(), None)
    assert table.held == table.stock_held == sum(storages.values())
    assert {row.backward for row in table.rows} == {"PyTorch", "view"}


def test_functional_calls_and_reused_layers_get_rows():
    model = tb.convert(Call(lambda m, x: m.layer(F.relu(m.layer(x))).sin(), layer=nn.Linear(4, 4)))
    rows = [(row.layer, row.kind, row.backward) for row in tb.summary(model, torch.randn(2, 4)).rows]
    assert rows == [
        ("layer", "Linear", "ours"),
        ("", "ReLU", "ours"),
        ("layer", "Linear", "ours"),
        ("", "Sin", "PyTorch"),
    ]


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes(fails):
    model = tb.convert(nn.Sequential(nn.ReLU(True), cnn(), nn.Linear(3 if fails else 2, 1)))
    x = torch.randn(8, 3, 16, 16)
    before, parameters = (
        copy.deepcopy([x, torch.get_rng_state(), *model.state_dict().values()]),
        list(model.parameters()),
    )
    with pytest.raises(RuntimeError) if fails else torch.no_grad():
        assert tb.summary(model, x).held
    assert all(map(torch.equal, before, [x, torch.get_rng_state(), *model.state_dict().values()]))
    assert all(a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_lazy_layers_are_refused():
    with pytest.raises(ValueError, match="run it once"):
        tb.summary(nn.LazyLinear(2), torch.randn(2, 2))


def test_each_op_says_what_ran_and_why(monkeypatch):
    monkeypatch.setattr(timing, "_MOSTLY_PYTHON", 0)
    monkeypatch.setattr(linear.product, "choices", {})
    monkeypatch.setattr(calibration, "choices", {})
    monkeypatch.setattr(calibration, "_stored", dict)  # in the tests every trial is a tie, which the library wins

    def forward(m, x):
        return F.gelu(m.layer(x)).sin().double().tanh().flatten()[:8].float().sigmoid()

    table = tb.summary(tb.convert(Call(forward, layer=nn.Linear(512, 512))), torch.randn(512, 512))
    ops = {op.op: (op.runs_on.split(",")[0], op.why) for op in table.ops}
    assert ops["linear"] == ("formula", "the library is faster here")
    assert ops["gelu"] == ("kernel", "")
    assert ops["sin"] == ("PyTorch", "we have no such op")
    assert ops["tanh"][1] == "no kernel for this dtype"
    assert ops["sigmoid"] == ("formula", "too small")
    assert all(op.seconds > 0 and op.stock_seconds > 0 for op in table.ops)
    assert "the library is faster here" in str(table)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_long_table_is_folded(numbered):
    blocks = {str(at) if numbered else f"b{at}": nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for at in range(50)}
    table = tb.summary(nn.Sequential(collections.OrderedDict(blocks)), torch.randn(3, 2))
    assert len(table.rows) == 100
    assert len(str(table).splitlines()) < 20
    assert ("*.* (Tanh) x50" if numbered else "Tanh x50") in str(table)
