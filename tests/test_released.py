"""What users stored with a release opens whole. `test_resuming.py` covers the training checkpoints."""

import pytest
import torch

import torch_backprop as tb
from tests.helpers import ROOT, assert_near, our_nodes
from tests.released.write import cnn, results

pytestmark = pytest.mark.parametrize("release", sorted(ROOT.glob("tests/released/[0-9]*")), ids=lambda path: path.name)


def assert_as_stored(model, release, name):
    stored = torch.load(release / "results.pt")
    assert our_nodes(model(stored["x"]))
    assert_near(*(torch.cat([each.flatten() for each in side]) for side in (results(model, stored["x"]), stored[name])))


@pytest.mark.parametrize("name", ["converted", "twins", "ruled"])
def test_a_pickled_model(release, name):
    assert_as_stored(torch.load(release / f"{name}.pt", weights_only=False), release, name)


def test_a_pickled_model_can_be_reverted(release):
    model = tb.revert(torch.load(release / "converted.pt", weights_only=False))
    assert not our_nodes(model(torch.randn(2, 3, 8, 8)))


def test_a_rules_state(release):
    model, state = tb.convert(cnn(torch.nn)), torch.load(release / "rule-state.pt")
    model.load_state_dict(state["weights"])
    tb.use_rule(model, tb.rules.FeedbackAlignment(seed=99)).load_state_dict(state["rule"])
    assert_as_stored(model, release, "ruled")
