"""The numbers that the lessons teach, and the saliency example."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchvision
from PIL import Image
from sklearn import metrics

from tests.helpers import ROOT, assert_near, run_script

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
approx = pytest.approx
LESSONS = sorted((ROOT / "examples" / "lessons").glob("[0-9]*.py"))


def lesson(number, *arguments):
    script = LESSONS[number - 1]
    try:
        variables = run_script(f"lessons/{script.name}", *arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert Image.open(f"{script.stem}.png").width > 900
    return SimpleNamespace(**variables)


def test_the_manual_shows_every_lesson():
    page = (ROOT / "docs" / "lessons.md").read_text()
    assert all(f"{script.stem}.py" in page and f"{script.stem}.png" in page for script in LESSONS)


def test_gradient_descent():
    got = lesson(1)
    assert (got.derivative, round(got.quotient, 6)) == (9, 9.010004)
    assert got.central_error.min() < got.forward_error.min() < min(got.forward_error[[0, -1]]) / 1e4
    assert [reason for _, reason in got.descents.values()] == ["the slope was flat", "the steps ran out"]
    assert got.critical.tolist() == approx([-1.5257, 0.2587, 1.2670], abs=1e-4)
    assert got.kinds == ["minimum", "saddle", "maximum"]


def test_graphs():
    got = lesson(2)
    assert (got.simple, got.two_paths) == ([-4, -4, 3, -4, 1], 1)
    assert (got.of_a_copy, got.of_a_sum.tolist()) == (7, [7, 7, 7])
    assert got.dscore.item() == approx(1 / (1 + math.exp(-1)) - 1)
    assert got.right == -20 != got.wrong
    assert "state between" in got.report.findings[0].message


def test_perceptron():
    (updates, mistakes), (_, on_xor) = lesson(3).results.values()
    assert (updates[0], updates[-1], mistakes[-1]) == ([0.2, -0.02, 0.02], [0.2, 0.23, 0.27], 0)
    assert min(on_xor) > 0


def test_delta_rule():
    got = lesson(4)
    assert got.delta_rule_gap < 1e-12
    assert got.angles.tolist() == approx([90] * 16)
    assert 0 < got.excess["batch, with momentum"] < got.excess["batch"] / 10
    assert max(got.excess["online"], got.excess["mini-batches of 8"]) < got.excess["batch"]


def test_matrices():
    got = lesson(5)
    assert max(*got.gaps.values(), got.collapse_gap) < 1e-14
    assert got.errors["tanh"] < 0.03 < 0.4 < got.errors["no activation"]
    assert got.costs == approx({depth: 2 - 1 / depth for depth in got.costs})


def test_activations():
    got = lesson(6)
    assert (got.slopes["sigmoid"][0], got.slopes["tanh"][0], got.at_the_corner) == (0.25, 1, [0, 1])
    assert got.reaching["sigmoid"][0] < 1e-11 < 0.1 < got.reaching["ReLU"][0]
    assert [each.count_nonzero() for each in got.jacobians.values()] == [5, 25]
    assert got.softmax_gap < 1e-15


def test_losses():
    got = lesson(7)
    assert list(got.pulls.values()) == approx([-1e-8, -1], rel=1e-6, abs=0)
    assert_near(got.gradient, got.y - got.t)
    assert (got.total, got.textbook) == approx((got.divergence + got.entropy, got.pytorch))


def test_why_backpropagation():
    exact, node, weight = lesson(8).progress.values()
    assert exact[-1] > 5 * node[-1] > 50 * weight[-1] > 0
    assert exact[-1] / exact[0] > 0.5 > node[-1] / node[0] > weight[-1] / weight[0]


def test_classifiers():
    accuracies = lesson(9).accuracies
    assert list(accuracies) == ["naive Bayes", "64-10", "64-50-10", "64-50-20-10"]
    assert 0.85 < accuracies["naive Bayes"] < accuracies["64-10"] < accuracies["64-50-10"]
    with pytest.raises(SystemExit, match="neither a folder"):
        lesson(9, "--data", "--dataset", "missing")


def test_generalisation():
    got = lesson(10)
    assert got.errors["training"][-1] < 0.05 < got.errors["test"][-1]
    assert got.widths[0] < got.chosen < got.widths[-1]
    truth, called = got.truth, got.scores > 0
    assert list(got.figures.values()) == approx(
        [
            metrics.precision_score(truth, called),
            metrics.recall_score(truth, called),
            metrics.recall_score(~truth, ~called),
            metrics.roc_auc_score(truth, got.scores),
        ]
    )


def test_your_own_layer():
    first_try, fixed = lesson(11).reports.values()
    assert "6 times too small" in first_try.findings[0].message
    assert fixed.ok


def test_the_saliency_example_draws_four_different_maps():
    torch.save(torchvision.models.resnet18().state_dict(), "weights.pt")
    maps = run_script("saliency.py", "--weights", "weights.pt")["maps"]
    assert len({each.sum().item() for each in maps.values() if each.isfinite().all()}) == 4
    assert Path("saliency.png").exists()
