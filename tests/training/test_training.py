"""The training command, its models, rules and metrics."""

import json
import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tests.helpers import assert_near, our_nodes
from torch_backprop.memory import extensions
from torch_backprop.training import Split, TrainingError, build_model, load, predict, train
from torch_backprop.training.cli import main
from torch_backprop.training.evaluation import Evaluation
from torch_backprop.training.models import MODELS, Whitening
from torch_backprop.training.optimization.learning import RULES
from torch_backprop.training.optimization.muon import Muon, orthogonalized
from torch_backprop.training.optimization.recipes import Recipe, Settings, share_of_peak
from torch_backprop.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_the_bare_command_learns_digits_and_fills_tensorboard(capsys, device):
    main(["train", "--device", device])
    assert capsys.readouterr().out.splitlines()[-1] == "tensorboard --logdir runs/digits-1"
    found = metrics("runs/digits-1")
    assert found["test_accuracy"] >= 0.95
    assert sum(found["images"].values()) == 1797
    assert set(found["per_class"]["7"]) == {"precision", "recall", "specificity", "auc", "images"}
    assert torch.tensor(found["confusion_matrix"]).trace() == round(found["test_accuracy"] * found["images"]["test"])
    events = EventAccumulator("runs/digits-1").Reload()
    tags = events.Tags()
    assert {"loss/train", "accuracy/validation", "learning_rate", "gradient_norm/1 Linear [1]"} <= set(tags["scalars"])
    assert {"weights/1.weight", "gradients/1.weight"} <= set(tags["histograms"])
    assert {"predictions", "confusion_matrix", "first_layer_filters", "gradient_flow"} <= set(tags["images"])
    assert ("worst_mistakes" in tags["images"]) == (found["test_accuracy"] < 1)
    assert len(events.PluginTagToContent("pr_curves")) == 10
    assert events.PluginTagToContent("hparams")
    assert len(events.Scalars("accuracy/test")) == 1

    stock = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    stock.load_state_dict(torch.load("runs/digits-1/weights.pt", weights_only=True))
    images, labels = load("digits").test
    scores = stock((images - found["input"]["mean"][0]) / found["input"]["std"][0])
    assert (scores.argmax(1) == labels).float().mean() == pytest.approx(found["test_accuracy"])


def test_the_seed_decides_the_run_and_no_run_is_overwritten(without_pictures):
    state = torch.get_rng_state()
    for seed in "001":
        main(["train", "--epochs", "1", "--seed", seed, "--device", "cpu"])
    first, again, other = (metrics(f"runs/digits-{number}")["test_loss"] for number in (1, 2, 3))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(SystemExit, match="already holds a run"):
        main(["train", "--out", "runs/digits-1"])


def test_stock_runs_the_same_recipe_without_our_layers(without_pictures, monkeypatch):
    main(["train", "--epochs", "2"])
    monkeypatch.delattr(extensions, "memory")  # any of our ops would now fail
    main(["train", "--epochs", "2", "--stock"])
    assert metrics("runs/digits-stock-1")["test_loss"] == pytest.approx(metrics("runs/digits-1")["test_loss"], rel=0.02)


def test_mixed_precision(without_pictures, device):
    model, dtypes = build_model("mlp", (1, 8, 8), 10), set()
    model[1].register_forward_hook(lambda _, __, y: dtypes.add(y.dtype.itemsize))
    assert train(model, load("digits"), epochs=3, amp=True, device=device)["test_accuracy"] > 0.9
    assert dtypes == {2}


def test_folds(without_pictures, tmp_path):
    main(["train", "--folds", "3", "--epochs", "2", "--out", "run"])
    found, folds = metrics("run"), [metrics(f"run/fold-{number}") for number in (1, 2, 3)]
    assert found["validation_accuracy"] == pytest.approx(sum(fold["validation_accuracy"] for fold in folds) / 3)
    assert sum(each["images"] for each in found["per_class"].values()) == len(load("digits").train.labels)
    main(["train", "--resume", "run"])
    assert metrics("run") == found
    with pytest.raises(SystemExit, match="training images for 500 folds"):
        main(["train", "--folds", "500"])
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("rule", [name for name in RULES if RULES[name].make])
def test_each_rule_learns_with_its_defaults(rule, without_pictures):
    main(["train", "--rule", rule, "--out", "run"])
    assert metrics("run")["test_accuracy"] > (0.5 if rule == "weight-perturbation" else 0.9)
    if RULES[rule].activation is None:  # a step has no true gradient to compare with
        angles = [each.value for each in EventAccumulator("run").Reload().Scalars("angle_to_gradient/1")]
        assert sum(angles[1:]) / len(angles[1:]) < 90


@pytest.mark.parametrize("rule", ["node-perturbation", "weight-perturbation"])
def test_an_estimator_moves_running_statistics_once_a_step(rule, without_pictures):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))
    train(model, load("digits"), epochs=1, rule=rule)
    assert model[1].num_batches_tracked == 26


def test_a_rule_comes_off_a_model_of_your_own_and_must_fit_it(without_pictures):
    model, data = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), load("digits")
    train(model, data, "run", epochs=1, rule="feedback-alignment")
    assert not hasattr(model[1], "feedback")
    assert not model.training
    with pytest.raises(TrainingError, match="a model of your own"):
        next(predict("run", []))
    with pytest.raises(TrainingError, match="does not fit this model"):
        train("linear", data, rule="surrogate")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 5, 13), (3, 1, 1)])
def test_models_fit_any_image_and_run_our_backward(name, shape):
    with torch.device("meta"):
        scores = build_model(name, shape, 7)(torch.randn(3, *shape))
    assert scores.shape == (3, 7)
    assert our_nodes(scores)


@pytest.mark.parametrize(("name", "amp"), [("cnn", False), ("resnet18", False), ("mlp", True)])
def test_a_whole_step_reads_no_value(name, amp, monkeypatch):
    """Meta tensors have none, so whatever would make a GPU wait raises here."""
    monkeypatch.setattr(torch.optim, "AdamW", lambda *args, fused, adam=torch.optim.AdamW, **more: adam(*args, **more))
    monkeypatch.setattr(torch, "autocast", lambda _, *args, autocast=torch.autocast: autocast("cpu", *args))
    split = Split(torch.randint(256, (32, 3, 16, 16), dtype=torch.uint8), torch.arange(32) % 4)
    settings = Settings(name, "quick", "backpropagation", False, amp, 0, None, Recipe(1, 8, 0.1, 2, True, muon=10))
    trainer = Trainer(build_model(name, (3, 16, 16), 4), split, settings, torch.device("meta"))
    assert trainer.take_step().is_meta
    assert all(each.grad.is_meta for each in trainer.model.parameters() if each.requires_grad)


def test_whitening_decorrelates_patches():
    layer, images = Whitening(3), torch.randn(200, 3, 9, 9).cumsum(1).cumsum(3)
    layer.fit(images)
    features = layer(nn.functional.pad(images, (0, 1, 0, 1), "replicate")).transpose(0, 1).flatten(1)
    assert_near(features[:12] @ features[:12].T / features.shape[1], torch.eye(12), 0.01)
    assert_near(features[12:], -features[:12])


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_steps_along_the_gradient_with_its_singular_values_evened_out(shape):
    gradient = torch.randn(shape)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    evened = left.T @ orthogonalized(gradient) @ right.T
    assert_near(evened, evened.diag().diag())
    assert 0.6 < evened.diag().min() <= evened.diag().max() < 1.3
    weight = torch.ones(*shape, 1, 1)
    weight.grad = gradient.view_as(weight)
    Muon([weight], lr=0.1).step()
    assert_near(weight.view(shape), shape[1] ** -0.5 - 0.1 * orthogonalized(gradient))


def test_figures_for_each_class():
    probabilities = torch.tensor([[0.9, 0.1, 0], [0.4, 0.6, 0], [0.7, 0.3, 0], [0.2, 0.8, 0], [0.1, 0.9, 0]])
    result = Evaluation(probabilities.log(), torch.tensor([0, 0, 1, 1, 1]))
    found = result.per_class(list("abc"))
    assert found["a"] == pytest.approx(
        {"precision": 0.5, "recall": 0.5, "specificity": 2 / 3, "auc": 5 / 6, "images": 2}
    )
    assert found["c"] == {"precision": None, "recall": None, "specificity": 1, "auc": None, "images": 0}
    assert (result.accuracy, result.worst_mistakes(9)) == (0.6, [2, 1])
    assert result.loss == pytest.approx(-math.log(0.9 * 0.4 * 0.3 * 0.8 * 0.9) / 5)


@pytest.mark.parametrize(
    "option", ["--epochs=0", "--batch-size=-1", "--lr=nan", "--model=vit", "--seed=x", "--folds=1", "--rule=hebb"]
)
def test_a_bad_option_gives_one_line(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", option])
    (line,) = capsys.readouterr().err.splitlines()
    assert option.split("=")[0] in line


def test_a_missing_gpu_gives_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        main(["train", "--device", "cuda"])


def test_a_batch_too_small_for_batch_norm_gives_one_line(without_pictures):
    with pytest.raises(TrainingError, match="raise --batch-size"):
        train(nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10)), load("digits"), batch_size=1)


def test_the_schedule_rises_and_falls():
    rates = [share_of_peak(step, 100, 0.2) for step in range(100)]
    assert rates[:20] == sorted(rates[:20])
    assert rates[20:] == sorted(rates[20:], reverse=True)
    assert 0 < min(rates) < 0.01 < 0.97 < max(rates) <= 1
