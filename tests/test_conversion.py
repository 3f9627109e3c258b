import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, assert_near, graph_nodes, our_nodes, run


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight

    def forward(self, x, scale=2.0):
        return self.second(F.relu(self.first(x))) * scale


def names(outputs):
    return sorted(type(node).__name__.removesuffix("FunctionBackward") for node in our_nodes(outputs))


def test_resnet18_converts_unmodified(device):
    stock = torchvision.models.resnet18(num_classes=5).to(device, torch.float64)
    ours, x = tb.convert(copy.deepcopy(stock)), torch.randn(3, 3, 40, 40, dtype=torch.float64, device=device)
    assert_all_near(run(ours, x, ours=True), run(stock, x, ours=False), 1e-9)
    y = ours(x)
    assert {node.name() for node in graph_nodes(y) - set(our_nodes(y))} == {
        "torch::autograd::AccumulateGrad",
        "ViewBackward0",
    }


def test_convert_and_revert_keep_parameters_hooks_optimisers_and_keys():
    model, calls, x = Net(), [], torch.randn(3, 6)
    optimizer, keys, parameters = (
        torch.optim.SGD(model.parameters(), 0.1),
        list(model.state_dict()),
        list(model.parameters()),
    )
    model.first.register_forward_hook(lambda *_: calls.append("forward"))
    model.second.register_full_backward_hook(lambda *_: calls.append("backward"))
    for change, expected in ((tb.convert, ["Linear", "Linear", "Multiply", "ReLU"]), (tb.revert, [])):
        assert change(change(model)) is model
        before, y = model.first.weight.clone(), model(x)
        assert names(y) == expected
        y.sum().backward()
        optimizer.step()
        assert not torch.equal(model.first.weight, before)
        assert list(model.state_dict()) == keys
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert calls == ["forward", "backward"] * 2
    assert [type(each) for each in model.modules()] == [Net, nn.Linear, nn.Linear]


def test_a_converted_model_looks_like_the_original():
    model = tb.convert(Net())
    assert isinstance(model, Net)
    assert repr(model) == repr(Net())
    assert inspect.signature(model.forward) == inspect.signature(Net().forward)
    assert "ReLU" in names(model.forward(torch.randn(3, 6), scale=1.0))


def reloaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, reloaded])
def test_copies_stay_converted(duplicate):
    model, x = tb.convert(nn.Sequential(Net())), torch.randn(3, 6)
    assert names(duplicate(model)(x)) == names(model(x))
    assert torch.equal(duplicate(model)(x), model(x))


def test_parametrised_and_lazy_layers():
    model = tb.convert(
        nn.Sequential(parametrizations.weight_norm(nn.Linear(6, 4)), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    )
    x = torch.randn(5, 6)
    assert names(model(x)) == ["BatchNorm", "Linear", "Linear"]
    assert [type(layer) for layer in model[1:]] == [tb.nn.BatchNorm1d, tb.nn.Linear]
    assert_near(tb.revert(copy.deepcopy(model))(x), model(x))
    assert not names(tb.revert(copy.deepcopy(model))(x))
    assert type(parametrize.remove_parametrizations(model[0], "weight")) is tb.nn.Linear


def test_subclasses_keep_their_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = Doubled(6, 3), torch.randn(4, 6)
    want = run(model, x, ours=False)
    assert_all_near(run(tb.convert(model), x, ours=True), want)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.add(x.detach(), 1, out=torch.empty(3, 6)) + x,
        lambda x: torch.cat([x, x], axis=1),
        lambda x: torch.cat(tensors=(x, torch.empty(0), x), dim=1),
        lambda x: x.softmax(1, torch.float64),
        lambda x: F.relu(input=x) + torch.arange(6) + torch.arange(6).relu() * 2,
        lambda x: (x * 1j).tanh().real,
        lambda x: F.linear(x.to_sparse(), x),
        lambda x: F.linear(x, x[0]),
        lambda x: torch.func.grad(lambda h: h.tanh().sum())(x),
    ],
)
def test_unusual_spellings_and_tensors_give_what_stock_gives(call):
    model, x = Call(lambda _, x: call(x)), torch.randn(3, 6, requires_grad=True)
    want = model(x)
    assert_near(tb.convert(model)(x), want)


def test_tensor_subclasses_keep_their_own_rules():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "relu!" if function is F.relu else super().__torch_function__(function, types, args, kwargs)

    assert tb.convert(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))(torch.ones(2).as_subclass(Loud)) == "relu!"


def test_only_a_module_converts():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        tb.convert(Net)


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(F.softplus(x), 0.5)

    def method(self, x):
        return F.dropout(F.softplus(x), 0.5)


REGIONS = {
    "lambda": lambda m: lambda x: F.dropout(F.softplus(x), 0.5),
    "method": lambda m: m.noisy.method,
    "module": lambda m: m.noisy,
    "forward": lambda m: m.noisy.forward,
    "layer": lambda m: lambda x: m.drop(F.softplus(x)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("middle", [None, False, True])
@pytest.mark.parametrize("outer", [None, False, True])
def test_a_checkpoints_rerun_draws_the_same_mask(region, inner, middle, outer, device):
    def wrapped(function, reentrant):
        return function if reentrant is None else lambda x: checkpoint(function, x, use_reentrant=reentrant)

    model = tb.convert(
        Call(lambda m, x: wrapped(wrapped(REGIONS[region](m), inner), middle)(x), noisy=Noisy(), drop=nn.Dropout())
    )
    x = torch.randn(200, device=device, requires_grad=True)
    y = wrapped(model, outer)(x)
    y.sum().backward()
    assert_near(x.grad, (y != 0) * 2 * x.sigmoid())


def test_a_converted_model_compiles_whole():
    torch.compiler.reset()
    model, x = Net(), torch.randn(3, 6)
    want = run(model, x, ours=False)
    assert_all_near(run(torch.compile(tb.convert(model), fullgraph=True, backend="aot_eager"), x, ours=False), want)
