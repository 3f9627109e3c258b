import copy
import gc
import inspect
import io
import re
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import Call, assert_all_near, assert_near, graph_nodes, launches, our_nodes, run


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
    assert [type(each) for each in model.modules()] == [Net, nn.Linear, nn.Linear]
    assert vars(tb.revert(tb.convert(Net()))).keys() == vars(Net()).keys()
    assert repr(model) == repr(Net())
    for look in (inspect.signature, inspect.getfullargspec, inspect.getsource, inspect.getdoc, inspect.ismethod):
        assert look(model.forward) == look(Net().forward)
    assert "ReLU" in names(model.forward(torch.randn(3, 6), scale=1.0))


def reloaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, reloaded])
def test_copies_stay_converted(duplicate):
    model, x = tb.convert(nn.Sequential(Net())), torch.randn(3, 6)
    assert names(duplicate(model)(x)) == names(model(x))
    assert torch.equal(duplicate(model)(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, reloaded])
@pytest.mark.parametrize("make", [lambda: nn.LeakyReLU(0.1), lambda: tb.nn.LeakyReLU(0.1)])
def test_a_copy_runs_on_its_own_attributes(duplicate, make):
    other = duplicate(model := tb.convert(make()))
    other.negative_slope = 0.5
    assert [each.forward(torch.tensor(-10.0)).item() for each in (model, other)] == [-1, -5]


@pytest.mark.parametrize("ruled", [False, True])
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, reloaded, tb.revert])
def test_a_deleted_model_is_freed_at_once(duplicate, ruled):
    model = tb.convert(nn.Sequential(Net(), nn.LSTM(6, 6)))
    ruled and tb.use_rule(model, tb.rules.FeedbackAlignment())
    model = duplicate(model)
    model(torch.randn(3, 6))[0].sum().backward()
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert [each() for each in references] == [None] * len(references)
    finally:
        gc.enable()


def test_forward_outlives_its_model():
    model, x = Net(), torch.randn(3, 6)
    forward = tb.convert(copy.deepcopy(model)).forward
    assert_near(forward(x), model(x))
    assert names(forward(x)) == ["Linear", "Linear", "Multiply", "ReLU"]


def test_a_graph_outlives_its_model_and_rule():
    model, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    tb.use_rule(model, tb.rules.FeedbackAlignment())
    want, y = torch.autograd.grad(model(x).sum(), x), model(x)
    del model
    assert_all_near(torch.autograd.grad(y.sum(), x), want)


@pytest.mark.parametrize("converted_first", [False, True])
def test_whatever_was_patched_is_what_runs(converted_first):
    def patched(model):
        model[0]._conv_forward = lambda x, weight, bias: F.conv1d(x.flip(-1), weight, bias)
        model[1].forward = types.MethodType(lambda self, x: x.tanh(), model[1])
        return model

    stock, x = nn.Sequential(nn.Conv1d(2, 2, 2), nn.ReLU()), torch.randn(2, 2, 5)
    model = copy.deepcopy(stock)
    model = patched(tb.convert(model)) if converted_first else tb.convert(patched(model))
    assert names(model(x)) == ["Conv", "Tanh"]
    assert_all_near(run(model, x, ours=True), want := run(patched(stock), x, ours=False))
    assert_all_near(run(tb.revert(model), x, ours=False), want)


def test_a_class_patched_later_and_a_static_forward(monkeypatch):
    class Static(nn.Module):
        @staticmethod
        def forward(x):
            return x.sigmoid()

    model = tb.convert(nn.Sequential(Static(), nn.ReLU()))
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.tanh())
    assert names(model(torch.ones(2, requires_grad=True))) == ["Sigmoid", "Tanh"]


def test_no_subclass_is_made():
    before = Net.__subclasses__(), nn.Linear.__subclasses__()
    tb.convert(Net())
    assert (Net.__subclasses__(), nn.Linear.__subclasses__()) == before


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_pytorchs_own_forward_reaches_what_its_twin_does(case):
    converted, twin = (tb.convert(case.module(ours))(*case.inputs()) for ours in (False, True))
    assert names(converted) == names(twin) != []


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        ("0", ["Conv", "Linear", "ReLU"]),
        ("*.first", ["Conv", "Linear", "Linear", "Multiply", "ReLU", "ReLU"]),
        (re.compile(r"0\.\w+|3"), ["Linear", "Multiply", "ReLU", "ReLU"]),
        (Net, ["Conv", "Linear", "ReLU"]),
        ([nn.ReLU, tb.nn.Linear], ["Conv", "Multiply"]),
        (nn.Conv2d, ["Conv", "Linear", "Linear", "Linear", "Multiply", "ReLU", "ReLU"]),
        ("", []),
    ],
)
def test_excluded_parts_stay_with_pytorch(exclude, left):
    model, x = nn.Sequential(Net(), nn.ReLU(), nn.Linear(6, 6), nn.Conv1d(3, 3, 1)), torch.randn(3, 6)
    want = run(model, x, ours=False)
    assert names(reloaded(tb.convert(model, exclude=exclude))(x)) == left
    assert_all_near(run(model, x, ours=bool(left)), want)
    assert len(names(tb.convert(model)(x))) == 7


def test_a_wrong_exclusion_changes_nothing():
    model = Net()
    with pytest.raises(ValueError, match="matches nothing"):
        tb.convert(model, exclude=[model.first, "third"])
    with pytest.raises(TypeError, match="take types"):
        tb.convert(model, exclude=3)
    assert not names(model(torch.randn(3, 6)))


def test_an_excluded_part_may_edit_what_a_recipe_reads():
    def forward(m, x):
        y = m.layer(F.gelu(h := F.layer_norm(x, (256,))))
        m.editor(h)
        return y

    model = Call(forward, layer=nn.Linear(256, 4), editor=Call(lambda _, h: h.data.mul_(-2)))
    want = run(model, x := torch.randn(256, 256, requires_grad=True), ours=False)
    assert_all_near(run(tb.convert(model, exclude="editor"), x, ours=True), want)


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference_steps_aside_unless_a_kernel_wins(context):
    stock = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()).eval()
    model, small, large = tb.convert(copy.deepcopy(stock)), torch.randn(1, 32, 4, 4), torch.randn(4, 32, 32, 32)
    with context(), launches() as launched:
        assert not [name for name in python_calls(lambda: model(small)) if "routing" in name]
        assert torch.equal(model(small), stock(small))
        assert not launched
        assert_near(model(large), stock(large))
        assert launched


def test_a_pass_without_gradients_draws_the_masks_of_one_with_them():
    def attend(m, x):
        return F.scaled_dot_product_attention(x, x, checkpoint(m.noisy, x, use_reentrant=False), dropout_p=0.5)

    layers = Call(attend, noisy=Noisy()), nn.TransformerEncoderLayer(8, 2, 8, 0.5), nn.GRU(8, 8, 2, dropout=0.5)
    model = tb.convert(nn.Sequential(*layers))
    x, ys = torch.randn(5, 3, 8), []
    for gradients in (False, True):
        torch.manual_seed(1)
        with torch.set_grad_enabled(gradients):
            ys.append(model(x)[0])
    assert_near(*ys)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kinds", [nn, tb.nn])
def test_a_frozen_encoder_gives_zeros_at_padded_positions(kinds):
    encoder = kinds.TransformerEncoder(kinds.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    model = Call(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask), encoder=encoder.requires_grad_(False))
    mask = torch.arange(5) >= torch.tensor([[3], [5]])
    assert not tb.convert(model.eval())(torch.randn(2, 5, 8), mask)[mask].any()


def test_parametrised_and_lazy_layers():
    model = tb.convert(
        nn.Sequential(parametrizations.weight_norm(nn.Linear(6, 4)), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    )
    x = torch.randn(5, 6)
    assert names(model(x)) == ["BatchNorm", "Linear", "Linear"]
    assert [type(layer) for layer in model[1:]] == [nn.BatchNorm1d, nn.Linear]
    assert_near(tb.revert(copy.deepcopy(model))(x), model(x))
    assert not names(tb.revert(copy.deepcopy(model))(x))
    assert type(parametrize.remove_parametrizations(model[0], "weight")) is nn.Linear
    assert not names(tb.revert(parametrizations.weight_norm(tb.nn.Linear(6, 4)))(x))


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
