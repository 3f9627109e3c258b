"""Each rule against a reference that is written out by hand, and the ways in which a rule could be lost."""

import copy
import pickle
import re

import captum.attr
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, assert_near
from torch_backprop import rules
from torch_backprop.core import private
from torch_backprop.core.state import state
from torch_backprop.rules import families

both_kinds = pytest.mark.parametrize("convert", [tb.convert, tb.revert])


def mlp(activation=nn.Tanh, device="cpu"):
    return nn.Sequential(nn.Linear(5, 7), activation(), nn.Linear(7, 6), activation(), nn.Linear(6, 3)).to(
        device, torch.float64
    )


def gradients(model, x, dy=None):
    x = x.detach().requires_grad_()
    y = model(x)
    return torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y) if dy is None else dy)


def by_hand(model, x, dy, send):
    """The MLP's backward pass, with send(layer, its delta) as the gradient of the layer's input."""
    h1 = model[0](x).tanh()
    h2 = model[2](h1).tanh()
    delta2 = send(model[4], dy) * (1 - h2**2)
    delta1 = send(model[2], delta2) * (1 - h1**2)
    return [send(model[0], delta1), delta1.T @ x, delta1.sum(0), delta2.T @ h1, delta2.sum(0), dy.T @ h2, dy.sum(0)]


@both_kinds
@pytest.mark.parametrize("name", ["FeedbackAlignment", "DirectFeedbackAlignment", "SignSymmetry"])
def test_feedback_rules_on_an_mlp(name, convert, device):
    model, x, dy = (
        convert(mlp(device=device)),
        torch.randn(4, 5).double().to(device),
        torch.randn(4, 3).double().to(device),
    )
    send = {
        "FeedbackAlignment": lambda layer, delta: delta @ layer.feedback,
        "DirectFeedbackAlignment": lambda layer, delta: dy @ layer.feedback,
        "SignSymmetry": lambda layer, delta: delta @ layer.weight.sign() * layer.weight.square().mean().sqrt(),
    }[name]
    with tb.use_rule(model, getattr(rules, name)()):
        assert_all_near(gradients(model, x, dy), by_hand(model, x, dy, send))
    assert_all_near(gradients(model, x, dy), by_hand(model, x, dy, lambda layer, delta: delta @ layer.weight))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 2, padding="same", groups=2), (2, 4, 7)),
        (nn.Conv2d(4, 6, 3, 2, 1, padding_mode="reflect"), (2, 4, 7, 6)),
        (nn.ConvTranspose2d(4, 3, 3, 2), (4, 3, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_feedback_in_a_convolution(layer, shape):
    x, true = torch.randn(shape), copy.deepcopy(layer)
    with tb.use_rule(layer, rules.FeedbackAlignment()):
        other = copy.deepcopy(true)
        other.weight.data = layer.feedback
        assert_all_near(gradients(layer, x), [gradients(other, x)[0], *gradients(true, x)[1:]])


def test_an_unmodified_resnet_keeps_its_values_and_with_its_weights_as_feedback_its_gradients():
    model, x = torchvision.models.resnet18(num_classes=4).eval(), torch.randn(4, 3, 64, 64)
    y, true, checkpoint_before = model(x), gradients(model, x), copy.deepcopy(model.state_dict())
    with tb.use_rule(model, rules.FeedbackAlignment()) as handle:
        assert torch.equal(model(x), y)
        assert list(model.state_dict()) == list(checkpoint_before)
        model.load_state_dict(checkpoint_before)
        random = gradients(model, x)
        assert F.cosine_similarity(random[1].flatten(), true[1].flatten(), 0).abs() < 0.3
        assert all(0.2 < each.norm() / other.norm() < 5 for each, other in zip(random, true, strict=True))
        handle.load_state_dict(
            {key: model.get_parameter(key.replace("feedback", "weight")) for key in handle.state_dict()}
        )
        assert_all_near(gradients(model, x), true, 1e-4)
    assert not any("forward" in vars(each) or hasattr(each, "feedback") for each in model.modules())


@pytest.mark.parametrize("rule", [rules.FeedbackAlignment(), rules.DirectFeedbackAlignment(), rules.SignSymmetry()])
def test_gradients_keep_their_size_through_depth(rule):
    model = nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(128, 128), nn.ReLU())])
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    tb.use_rule(model, rule)
    norms = [each.norm() for each in gradients(model, torch.randn(32, 128), torch.randn(32, 128))[2::2]]
    assert max(norms) < 4 * min(norms)


def test_state_is_seeded_follows_the_model_and_can_be_restored(tmp_path):
    models, x, state = [mlp().float() for _ in range(3)], torch.randn(4, 5), torch.get_rng_state()
    for model in models[1:]:
        model.load_state_dict(models[0].state_dict())
    first, again, other = (
        tb.use_rule(model, rules.FeedbackAlignment(seed)) for model, seed in zip(models, (0, 0, 1), strict=True)
    )
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(models[0][2].feedback, models[2][2].feedback)
    torch.save(first.state_dict(), tmp_path / "rule.pt")
    other.load_state_dict(torch.load(tmp_path / "rule.pt", weights_only=True))
    for twin in (models[2], copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0])), tb.convert(models[1])):
        assert_all_near(gradients(twin, x), gradients(models[0], x))
    assert models[0].double()[0].feedback.dtype is torch.float64
    with pytest.raises(ValueError, match=r"lacks 0\.feedback"):
        first.load_state_dict({})
    rules.remove_rules(twin := copy.deepcopy(models[0]))
    assert not hasattr(twin[0], "feedback")
    assert hasattr(models[0][0], "feedback")


def test_direct_feedback_is_restored_before_its_first_pass():
    model, x = mlp(), torch.randn(4, 5).double()
    with tb.use_rule(model, rules.DirectFeedbackAlignment(1)) as handle:
        want, state = gradients(model, x), handle.state_dict()
    tb.use_rule(model, rules.DirectFeedbackAlignment(2)).load_state_dict(state)
    assert_all_near(gradients(model, x), want)


@both_kinds
def test_feedback_reaches_the_projections_of_attention(convert):
    layer, x = convert(nn.TransformerEncoderLayer(8, 2, 16, 0.0)), torch.randn(5, 3, 8)
    y = layer(x)
    with tb.use_rule(layer, rules.FeedbackAlignment()) as handle:
        assert_near(layer(x), y)
        gradients(layer, x)
        assert set(handle.state_dict()) == {
            "self_attn.feedback",
            "self_attn.feedback_1",
            "linear1.feedback",
            "linear2.feedback",
        }


X = torch.tensor([-2.5, -0.6, 0.0, 0.4, 1.5])


@pytest.mark.parametrize(
    ("layer", "values"),
    [
        (tb.nn.Step(), [0, 0, 0, 1, 1]),
        (tb.nn.Sign(), [-1, -1, 0, 1, 1]),
        (tb.nn.Round(), [-2, -1, 0, 0, 2]),
        (Call(lambda _, x: x.sign()), [-1, -1, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize(
    ("rule", "slopes"),
    [
        (rules.StraightThrough(), torch.ones(5)),
        (rules.StraightThrough(limit=1), torch.tensor([0.0, 1, 1, 1, 0])),
        (rules.Surrogate(sharpness=2), 1 - X.tanh() ** 2),
        (rules.Surrogate("fast-sigmoid"), 1 / (1 + X.abs()) ** 2),
        (rules.Surrogate("arctan"), X.atan().cos() ** 2),
        (rules.Surrogate("triangle"), torch.tensor([0, 0.4, 1, 0.6, 0])),
        (rules.Surrogate(torch.exp), X.exp()),
    ],
)
def test_surrogates(layer, values, rule, slopes):
    assert not gradients(layer, X)[0].any()
    with tb.use_rule(layer, rule):
        assert layer(X).tolist() == values
        assert_near(gradients(layer, X, 3 * torch.ones(5))[0], 3 * slopes)


RELUS = {
    "module": lambda: nn.ReLU(),
    "in place": lambda: nn.Sequential(Call(lambda _, x: x.clone()), nn.ReLU(True)),
    "F.relu": lambda: Call(lambda _, x: F.relu(x)),
    "torch.relu": lambda: Call(lambda _, x: torch.relu(x)),
    "relu_": lambda: Call(lambda _, x: x.clone().relu_()),
    "on a view": lambda: Call(lambda _, x: F.relu(x.clone().view(1, 5), inplace=True).view(5)),
    "used twice": lambda: Call(lambda m, x: torch.cat([m.relu(x[:2]), m.relu(x[2:])]), relu=nn.ReLU()),
    "checkpointed": lambda: Call(
        lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=Call(lambda _, x: x.relu())
    ),
}


@both_kinds
@pytest.mark.parametrize("spelling", RELUS)
@pytest.mark.parametrize(
    ("rule", "dx"),
    [
        (rules.GuidedBackpropagation(), [0, 0, 0, 0, 5]),
        (rules.Deconvnet(), [1, 0, 3, 0, 5]),
        (rules.Subgradient(0.5), [0, 0, 1.5, -4, 5]),
        (rules.StraightThrough(), [1, -2, 3, -4, 5]),
    ],
)
def test_rules_for_relu_reach_every_spelling(spelling, rule, dx, convert, policy):
    model = convert(RELUS[spelling]())
    tb.use_rule(model, rule, where=nn.ReLU)
    assert torch.equal(model.forward(X), X.relu())
    assert gradients(model, X, torch.tensor([1.0, -2, 3, -4, 5]))[0].tolist() == dx


@pytest.mark.parametrize("kind", [kind for kind in families.ELEMENTWISE if kind is not nn.Threshold])
@both_kinds
def test_any_activation_can_be_named(kind, convert):
    layer = convert(kind())
    tb.use_rule(layer, rules.StraightThrough(), where=kind)
    assert gradients(layer, X)[0].tolist() == [1] * 5


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
@pytest.mark.parametrize(
    ("rule", "method"), [(rules.GuidedBackpropagation(), "GuidedBackprop"), (rules.Deconvnet(), "Deconvolution")]
)
def test_saliency_on_resnet_is_captums(rule, method):
    model, x = (
        torchvision.models.resnet18(num_classes=4).eval().double(),
        torch.randn(2, 3, 48, 48).double().requires_grad_(),
    )
    reference = copy.deepcopy(model)
    for layer in reference.modules():  # Captum's hooks cannot run on in-place ReLUs
        layer.inplace = False
    with tb.use_rule(model, rule):
        (got,) = torch.autograd.grad(model(x)[:, 2].sum(), x)
    assert_near(got, getattr(captum.attr, method)(reference).attribute(x, target=2))


@pytest.mark.parametrize("activation", [nn.Tanh, lambda: nn.ReLU(True)])
def test_epsilon_lrp(activation):
    model, x = mlp(activation), torch.randn(4, 5).double()
    inputs = [x, model[:2](x), model[:4](x)]
    relevance = model(x)
    for layer, h in zip(model[::-2], inputs[::-1], strict=True):
        z = layer(h)
        relevance = (h[:, None] * layer.weight * (relevance / (z + 0.1 * z.sign()))[:, :, None]).sum(1)
    with tb.use_rule(model, rules.EpsilonLRP(0.1)):
        assert_near(x * gradients(model, x)[0], relevance)


def test_gradient_reversal():
    model, x = mlp(lambda: nn.ReLU(True)), torch.randn(4, 5).double()
    true = gradients(model, x)
    with tb.use_rule(model, rules.GradientReversal(0.3), where="2"):
        assert_all_near(gradients(model, x), [*(-0.3 * each for each in true[:3]), *true[3:]])


@pytest.mark.parametrize(
    ("options", "clip"),
    [
        ({"max_norm": 0.2}, lambda dy: dy * min(0.2 / dy.norm(), 1)),
        ({"max_value": 0.02}, lambda dy: dy.clamp(-0.02, 0.02)),
    ],
)
def test_clipping(options, clip):
    model, x = mlp(), torch.randn(4, 5).double().requires_grad_()
    h = x
    for layer in model:
        h = layer(h)
        if isinstance(layer, nn.Linear):
            h.register_hook(clip)
    want = torch.autograd.grad(h.sum(), [x, *model.parameters()])
    with tb.use_rule(model, rules.ClipGradient(**options)):
        assert_all_near(gradients(model, x), want)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("layer4.1.*", ["layer4.1.conv1", "layer4.1.conv2"]),
        ("layer1.0", ["layer1.0.conv1", "layer1.0.conv2"]),
        (nn.Linear, ["fc"]),
        ([tb.nn.Linear, "conv1"], ["conv1", "fc"]),
        (re.compile(r"layer[23].*downsample"), ["layer2.0.downsample.0", "layer3.0.downsample.0"]),
    ],
)
def test_where(where, expected):
    with torch.device("meta"):
        model = torchvision.models.resnet18()
    assert sorted(tb.use_rule(model, rules.FeedbackAlignment(), where).state_dict()) == [
        f"{name}.feedback" for name in expected
    ]


def test_layers_outside_the_choice_keep_the_true_gradient_and_rules_stack():
    model, x, dy = mlp(), torch.randn(4, 5).double(), torch.randn(4, 3).double()

    class Halved(rules.Rule):
        layers = (nn.Linear,)

        def backward(self, call, dy):
            return call.input_gradient(dy) / 2

    first, _ = tb.use_rule(model, rules.FeedbackAlignment(), where="2"), tb.use_rule(model, Halved())
    assert_all_near(
        gradients(model, x, dy),
        by_hand(model, x, dy, lambda layer, delta: delta @ getattr(layer, "feedback", layer.weight) / 2),
    )
    first.remove()
    assert_all_near(gradients(model, x, dy), by_hand(model, x, dy, lambda layer, delta: delta @ layer.weight / 2))


@pytest.mark.parametrize(
    ("rule", "where", "error"),
    [
        (rules.FeedbackAlignment(), "fc*", "matches nothing"),
        (rules.FeedbackAlignment(), "1", "matches nothing"),
        (rules.FeedbackAlignment(), nn.Conv2d, "matches nothing"),
        (rules.FeedbackAlignment(), [], "matches nothing"),
        (rules.GuidedBackpropagation(), None, "matches nothing"),
        (rules.StraightThrough(), None, "matches nothing"),
        (rules.GradientReversal(), None, "needs `where`"),
        (rules.FeedbackAlignment, None, "expected a Rule"),
        (rules.WeightPerturbation(), None, "estimators are called"),
        (rules.FeedbackAlignment(), 3, "take types"),
    ],
)
def test_a_rule_that_matches_nothing_raises_and_changes_nothing(rule, where, error):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=error):
        tb.use_rule(model, rule, where)
    assert not any("forward" in vars(each) for each in model.modules())


def test_code_that_never_runs_the_layer_raises_when_it_is_called():
    model = Call(lambda _, x: x.tanh())
    tb.use_rule(model, rules.Deconvnet())
    with pytest.raises(rules.RuleError, match="ran none"):
        gradients(model, X)


TRACERS = {
    "grad": lambda m, x: torch.func.grad(lambda x: m(x).sum())(x),
    "vmap": lambda m, x: torch.func.vmap(m)(x),
    "compiled grad": lambda m, x: torch.compile(torch.func.grad(lambda x: m(x).sum()), backend="aot_eager")(x),
    "fullgraph": lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True)(x),
    "export": lambda m, x: torch.export.export(m, (x,)),
    "make_fx": lambda m, x: make_fx(m)(x),
    "jit.trace": lambda m, x: torch.jit._trace.trace(m, x),
    "jit.script": lambda m, x: torch.jit._script.script(m),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_where_a_rule_cannot_take_effect_it_raises(tracer):
    torch.compiler.reset()
    model = mlp()
    tb.use_rule(model, rules.SignSymmetry())
    with pytest.raises(Exception, match=None if tracer in ("fullgraph", "jit.script") else "cannot take effect"):
        TRACERS[tracer](model, torch.randn(4, 5).double())
    assert private.innermost_function_mode() is None


def test_a_symbolic_trace_does_not_lose_a_rule():
    model = nn.Sequential(Call(lambda _, x: x.relu()))
    tb.use_rule(model, rules.Deconvnet())
    with pytest.raises(rules.RuleError):
        torch.fx.symbolic_trace(model)


@both_kinds
def test_torch_compile_keeps_the_rule(convert):
    torch.compiler.reset()
    model, x = convert(mlp()), torch.randn(4, 5).double()
    tb.use_rule(model, rules.SignSymmetry(), where="2")
    assert_all_near(gradients(torch.compile(model, backend="aot_eager"), x), gradients(model, x))


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_lambda_raises(reentrant, convert):
    model = convert(Call(lambda _, x: checkpoint(lambda h: h.relu(), x, use_reentrant=reentrant)))
    tb.use_rule(model, rules.Deconvnet())
    with pytest.raises(rules.RuleError, match="checkpoint a module"):
        gradients(model, X)


def test_a_call_that_only_pytorch_can_run_raises():
    layer = nn.Linear(3, 3, dtype=torch.complex64)
    tb.use_rule(layer, rules.SignSymmetry())
    with pytest.raises(rules.RuleError, match="only PyTorch's own op"):
        layer(torch.randn(2, 3, dtype=torch.complex64))


def test_autocast_and_replay_still_work(always):
    model, x = (
        tb.convert(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(True), nn.Linear(32, 3))),
        torch.randn(64, 32),
    )
    tb.use_rule(model, rules.FeedbackAlignment())
    with state.changed("audit", []) as entries:
        y = model(x)
    assert y.requires_grad
    assert any(entry().plan for entry in entries if entry())
    dy = torch.randn(64, 3)
    want = gradients(model, x, dy)[0]
    with torch.autocast("cpu"):
        y = model(x.requires_grad_())
    assert_near(torch.autograd.grad(y, x, dy.bfloat16())[0], want, 0.2)  # some ReLUs flip


def per_sample_loss(model, x, target):
    return lambda: (model(x) - target).square().sum(1)


@pytest.mark.parametrize(
    "estimator", [rules.WeightPerturbation(1e-4, 1500), rules.NodePerturbation(1e-4, 300)], ids=["weight", "node"]
)
def test_perturbation_averages_to_the_gradient_with_no_backward_pass(estimator):
    model, x, target = mlp(), torch.randn(4, 5).double(), torch.randn(4, 3).double()
    model.insert(2, nn.Dropout(0.2))
    loss, before, ran = per_sample_loss(model, x, target), copy.deepcopy(model.state_dict()), []
    torch.manual_seed(1)
    value = loss().mean()
    true = torch.cat([each.flatten() for each in torch.autograd.grad(value, list(model.parameters()))])
    model[1].register_forward_hook(lambda _, __, y: ran.append(y.requires_grad))
    torch.manual_seed(1)
    assert estimator(model, loss) == value
    assert not any(ran)
    assert (torch.cat([each.grad.flatten() for each in model.parameters()]) - true).norm() < 0.4 * true.norm()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [rules.WeightPerturbation, rules.NodePerturbation])
def test_one_perturbation_is_the_noise_times_the_slope_along_it(kind):
    layer, x, target = nn.Linear(5, 3, bias=False).double(), torch.randn(4, 5).double(), torch.randn(4, 3).double()
    kind(seed=7)(layer, per_sample_loss(layer, x, target))
    dy = 2 * (layer(x) - target) / 4
    noise = torch.randn(
        (3, 5) if kind is rules.WeightPerturbation else (4, 3), generator=torch.Generator().manual_seed(7)
    ).double()
    want = (
        noise * (noise * (dy.T @ x)).sum()
        if kind is rules.WeightPerturbation
        else (noise * (noise * dy).sum(1, keepdim=True)).T @ x
    )
    assert_near(layer.weight.grad, want, 1e-9)


@pytest.mark.parametrize("kind", [rules.WeightPerturbation, rules.NodePerturbation])
def test_perturbation_moves_running_statistics_once(kind):
    model, x = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), torch.randn(4, 5)
    plain = copy.deepcopy(model)
    plain(x)
    kind(samples=3)(model, per_sample_loss(model, x, 0))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_angles():
    model, x = mlp(), torch.randn(4, 5).double()
    true = gradients(model, x)
    tb.use_rule(model, rules.FeedbackAlignment())
    cosine = F.cosine_similarity(*(torch.cat([each[1].flatten(), each[2]]) for each in (true, gradients(model, x))), 0)
    found = rules.angles(model, lambda: model(x).sum())
    assert (found["0"], found["4"]) == pytest.approx((cosine.acos().rad2deg().item(), 0), abs=1e-4)
    assert model[0].weight.grad is None
