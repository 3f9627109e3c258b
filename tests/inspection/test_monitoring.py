import copy
import gc
import itertools
import json
import math
import pickle
import re
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import torchvision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.helpers import Call
from torch_backprop.core.state import state


def train(model, x, steps=1, loss=lambda y: y.float().square().mean(), lr=0.01):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e30)
        optimizer.step()


def watch(model, folder, *args, every=1, **options):
    with tb.Monitor(model, folder, every=every) as monitor:
        train(model, *args, **options)
    return monitor.alerts, EventAccumulator(str(folder), {"histograms": 0}).Reload()


def latest(events, prefix):
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith(f"{prefix}/")]
    return {tag.removeprefix(f"{prefix}/"): events.Scalars(tag)[-1].value for tag in tags}


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, 2))


@pytest.mark.parametrize("convert", [tb.convert, tb.revert])
def test_the_figures_are_those_of_the_true_gradients(convert, tmp_path, device):
    model, x = (
        convert(mlp(nn.ReLU(True), nn.Linear(8, 8), nn.Tanh())).to(device),
        9 * torch.randn(3, 5, 4, device=device),
    )
    outputs, before = [x], copy.deepcopy(model)
    for layer in tb.revert(before):
        outputs.append(layer(outputs[-1].clone()))
    *gradients, dweight = torch.autograd.grad(outputs[-1].square().mean(), [*outputs[1:], before[0].weight])
    norms = [each.norm().item() for each in gradients]
    alerts, events = watch(model, tmp_path, x)
    names = ["0 Linear [0]", "1 ReLU [1]", "2 Linear [2]", "3 Tanh [3]", "4 Linear [4]"]
    assert not alerts
    assert latest(events, "gradient_norm") == pytest.approx(dict(zip(names, norms, strict=True)), 1e-4)
    assert list(latest(events, "gradient_gain").values()) == pytest.approx(
        [a / b for a, b in itertools.pairwise(norms)], 1e-4
    )
    assert list(latest(events, "activation_mean").values()) == pytest.approx(
        [y.mean().item() for y in outputs[1:]], 1e-4
    )
    assert latest(events, "saturated") == pytest.approx({names[3]: (outputs[4].abs() > 0.98).float().mean().item()})
    assert list(latest(events, "dead")) == [names[1]]
    assert latest(events, "update_ratio")["0.weight"] == pytest.approx(
        0.01 * (dweight.norm() / before[0].weight.norm()).item(), 1e-3
    )
    assert {f"activations/{names[0]}", f"activation_gradients/{names[0]}", "weights/0.bias", "gradients/0.bias"} <= set(
        events.Tags()["histograms"]
    )
    assert events.Tags()["images"] == ["gradient_flow"]
    assert any("Tanh" in node.op and node.input for node in events.Graph().node)


@pytest.mark.parametrize("convert", [tb.convert, tb.revert])
def test_in_place_edits_and_reused_modules_change_no_result(convert, tmp_path, always):
    layers = (
        nn.Conv2d(3, 4, 3),
        torchvision.models.resnet.BasicBlock(4, 4),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(64, 2),
    )
    model, x = convert(nn.Sequential(*layers)), torch.randn(5, 3, 6, 6)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    train(plain, x, 5)
    torch.manual_seed(1)
    _, events = watch(model, tmp_path, x, 5, every=2)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    names = list(latest(events, "gradient_norm"))
    assert [name for name in names if "relu" in name or "Add" in name] == [
        "03 ReLU [1.relu]",
        "06 Add [1]",
        "07 ReLU [1.relu]",
    ]
    assert [event.step for event in events.Scalars(f"gradient_norm/{names[0]}")] == [0, 2, 4]


@pytest.mark.parametrize("every", [1, 100])
def test_replay_still_runs_and_nothing_is_kept(every, tmp_path, always):
    model, storages = tb.convert(mlp(nn.BatchNorm1d(8), nn.ReLU())), []
    model[2].register_forward_hook(lambda _, __, y: storages.append(StorageWeakRef(y.untyped_storage())))
    with tb.Monitor(model, tmp_path, every):
        train(model, torch.randn(32, 4))
        with state.changed("audit", []) as entries:
            y = model(torch.randn(32, 4))
        assert any(entry().plan for entry in entries if entry())
        assert storages[-1].expired()
        gc.disable()
        del y  # with no backward pass
        alive = any(entry() for entry in entries)
        gc.enable()
        assert not alive


class Logarithm(nn.Module):
    """Harmless until it is armed."""

    armed = False

    def forward(self, x):
        return (x - 1e9).log() if self.armed else x + 1


class Root(Logarithm):
    def forward(self, x):
        return torch.where(x > 0, x.sqrt(), x) if self.armed else x + 1


@pytest.mark.parametrize("convert", [tb.convert, tb.revert])
@pytest.mark.parametrize(("culprit", "direction"), [(Logarithm, "forward"), (Root, "backward")])
def test_the_first_nan_is_blamed_once_on_a_step_that_is_not_logged(
    culprit, direction, convert, tmp_path, caplog, device
):
    model, x = convert(mlp(nn.Tanh(), culprit(), nn.Tanh())).to(device), torch.randn(4, 4, device=device)
    with tb.Monitor(model, tmp_path) as monitor:
        train(model, x, 3, lr=1e-6)
        model[2].armed = True
        train(model, x, 3)
    (alert,) = monitor.alerts
    assert alert[:3] == (3, direction, "2")
    assert alert.sentence.startswith(f"Step 3: NaN first appeared in the {direction} pass of 2 ({culprit.__name__})")
    assert alert.sentence in caplog.text
    (text,) = EventAccumulator(str(tmp_path)).Reload().Tensors("alerts/text_summary")
    assert text.tensor_proto.string_val[0].decode() == alert.sentence


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_library_layer_is_found_by_a_rerun_that_disturbs_nothing(direction, tmp_path):
    model = nn.Sequential(
        nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.Dropout(), nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Conv1d(2, 2, 1)
    )
    x = torch.randn(2, 1, 70)
    with tb.Monitor(model, tmp_path) as monitor:
        train(model, x)
        with torch.no_grad():
            model[3].weight.fill_(math.nan if direction == "forward" else 1e-3)
            model[5].weight.fill_(1e30)
        model[3].bias.requires_grad_(False)
        plain, state = copy.deepcopy(model), torch.get_rng_state()
        (model(x) * 1e30).sum().backward() if direction == "backward" else model(x)
        after = torch.get_rng_state()
    torch.set_rng_state(state)
    plain(x)
    assert torch.equal(after, torch.get_rng_state())
    assert torch.equal(model[1].running_mean, plain[1].running_mean)
    assert monitor.alerts[0][1:3] == (direction, "3" if direction == "forward" else "5")
    assert direction == "backward" or "whose weight is not finite" in monitor.alerts[0].sentence


def test_functional_code_the_input_and_the_loss_are_blamed(tmp_path):
    model, x = (
        Call(lambda m, x: m.last(m.first(x).log()), first=nn.Linear(4, 8), last=nn.Linear(8, 2)),
        torch.randn(4, 4),
    )
    assert "forward pass of Log in the model (Call)" in watch(model, tmp_path / "1", x)[0][0].sentence
    assert "inf was already in the model's input" in watch(mlp(), tmp_path / "2", x / 0)[0][0].sentence
    assert "the loss sent" in watch(mlp(), tmp_path / "3", x, loss=lambda y: y.sqrt().nansum())[0][0].sentence


def test_a_masks_infinities_are_no_fault(tmp_path):
    mask = Call(lambda _, x: x.masked_fill(torch.arange(8) > 5, -math.inf))
    model, x = mlp(mask, nn.Softmax(1), Logarithm()), torch.randn(4, 4)
    with tb.Monitor(model, tmp_path) as monitor:
        train(model, x, 2)
        model[3].armed = True
        train(model, x)
    assert [alert.module for alert in monitor.alerts] == ["3"]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(True), Call(lambda _, x: x.relu())])
def test_a_dead_layer_is_blamed(activation, tmp_path):
    model = mlp(nn.ReLU(), nn.Linear(8, 8), activation, nn.Linear(8, 8), nn.ReLU())
    nn.init.constant_(model[2].bias, -50)
    (alert,), events = watch(model, tmp_path, torch.randn(16, 4), 3)
    assert (alert.kind, alert.module) == ("dead", "3")
    assert max(latest(events, "dead").values()) == 1


@pytest.mark.parametrize("with_weights", [False, True])
def test_twenty_sigmoids_are_blamed(with_weights, tmp_path):
    model = mlp(*[layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.Sigmoid())[not with_weights :]])
    (alert,), _ = watch(model, tmp_path, torch.randn(16, 4), 3)
    assert alert.kind == "vanishing"
    assert isinstance(model.get_submodule(alert.module), nn.Sigmoid)
    assert re.search(r"back to 0 \(Linear\), mostly in 20 Sigmoid layers with a gain of 0\.2", alert.sentence)


def test_an_exploding_layer_is_blamed(tmp_path):
    model = mlp(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data *= 1e8
    (alert,), _ = watch(model, tmp_path, torch.randn(16, 4))
    assert (alert.kind, alert.module) == ("exploding", "1")


def test_healthy_models_raise_no_alert(tmp_path):
    resnet = torchvision.models.resnet18(num_classes=3, zero_init_residual=True)
    assert not watch(resnet, tmp_path / "resnet", torch.randn(4, 3, 32, 32))[0]
    assert not watch(nn.TransformerEncoderLayer(8, 2, 16), tmp_path / "transformer", torch.randn(5, 3, 8))[0]


@pytest.mark.parametrize("scale", [1e25, 1e-25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_scales_keep_their_shape(scale, dtype, tmp_path):
    model, x = nn.Linear(50, 50, bias=False, dtype=dtype), (torch.randn(50, 50) * scale).to(dtype)
    alerts, events = watch(model, tmp_path, x, loss=lambda y: y.sum(), lr=0)
    histogram = events.Histograms("activations/0 Linear")[0].histogram_value
    assert not alerts
    assert sum(count > 0 for count in histogram.bucket) > 20
    assert 0.3 < latest(events, "activation_std")["0 Linear"] / scale < 1
    assert 10 < latest(events, "parameter_gradient_norm")["weight"] / scale < 1000


def test_all_nan_tensors_and_missing_gradients(tmp_path):
    layers = {
        "frozen": nn.Embedding(5, 4).requires_grad_(False),
        "sparse": nn.Embedding(5, 4, sparse=True),
        "unused": nn.Linear(2, 2),
    }
    model = Call(lambda m, ids: (m.frozen(ids) + m.sparse(ids)) * math.nan, **layers)
    with tb.Monitor(model, tmp_path, 1) as monitor:
        model(torch.tensor([1, 1, 3])).sum().backward()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(monitor.alerts) == 1
    assert list(latest(events, "parameter_gradient_norm")) == ["sparse.weight"]
    assert "weights/unused.weight" in events.Tags()["histograms"]


def test_steps_are_backward_passes_and_closing_leaves_nothing(tmp_path):
    model = Call(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=mlp(nn.ReLU()))
    x, hooks = (
        torch.randn(4, 4),
        lambda: sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()),
    )
    with tb.Monitor(model, tmp_path, 1) as monitor:
        with torch.no_grad():
            model(x)
        tb.summary(model, x)
        with pytest.raises(RuntimeError, match="shapes"):
            model(x[:, 1:])
        for twin in (copy.deepcopy(model.inner), pickle.loads(pickle.dumps(model.inner))):
            train(twin, x)
        (model(x) + model(2 * x)).sum().backward()
        assert monitor.step == 1
        pending = model(x)
    pending.sum().backward()
    assert (monitor.step, hooks()) == (1, 0)
    assert len(latest(EventAccumulator(str(tmp_path)).Reload(), "gradient_norm")) == 6


def test_a_compiled_model_is_watched_too(tmp_path):
    torch.compiler.reset()
    model = mlp(Logarithm())
    model[1].armed = True
    with tb.Monitor(model, tmp_path) as monitor:
        train(torch.compile(model, backend="aot_eager"), torch.randn(4, 4))
    assert [alert.module for alert in monitor.alerts] == ["1"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((nn.ReLU, "x"), TypeError), ((nn.ReLU(), 5), TypeError), ((nn.ReLU(), "x", 0), ValueError)],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error):
        tb.Monitor(*arguments)


def test_a_real_tensorboard_serves_it_all(tmp_path):
    model = mlp(nn.ReLU())
    model.add_module("<b>*x*", Logarithm())
    with tb.Monitor(model, tmp_path / "run", 1):
        train(model, torch.randn(4, 4), 2)
        model[-1].armed = True
        train(model, torch.randn(4, 4))
    options = ["--logdir", str(tmp_path), "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route):
                return opener.open(f"{address}/data/plugin/{route}", timeout=30).read().decode()

            deadline = time.monotonic() + 60
            while "gradient_flow" not in get("images/tags") and time.monotonic() < deadline:  # it is written last
                time.sleep(0.2)
            assert "gradient_norm/1 ReLU [1]" in json.loads(get("scalars/tags"))["run"]
            assert "activations/1 ReLU [1]" in json.loads(get("histograms/tags"))["run"]
            assert "gradient_flow" in get("images/tags")
            assert "Gain" in get("custom_scalars/layout")
            assert "ReluBackward" in get("graphs/graph?run=run")
            assert (
                "of &lt;b&gt;*x* (Logarithm)" in json.loads(get("text/text?run=run&tag=alerts/text_summary"))[0]["text"]
            )
        finally:
            server.terminate()
