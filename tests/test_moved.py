"""What users stored with a release opens whole. `test_resuming.py` covers the training checkpoints."""

import pickle

import pytest
import torch

import torch_backprop as tb
from tests.helpers import ROOT, assert_near, our_nodes
from tests.released.write import cnn, public_names, results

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


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="they were stored with a newer PyTorch")
def test_every_module_and_functional_is_found(release):
    stored = pickle.loads((release / "names.pickle").read_bytes())
    assert len(stored) > 190
    assert stored.items() <= public_names().items()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("layers.gates.GELUFunction", "layers.activations.gated.GELUFunction"),
        ("layers.norm_gradient.NormFunction", "layers.normalization.NormFunction"),
        ("training.muon.Muon", "training.optimization.muon.Muon"),
        ("training.data.Split", "training.data.sets.Split"),
    ],
)
def test_ops_and_training_objects_are_found(release, old, new):
    def load(path):
        return pickle.loads(b"ctorch_backprop.%s\n%s\n." % tuple(path.encode().rsplit(b".", 1)))

    assert load(old) is load(new)
