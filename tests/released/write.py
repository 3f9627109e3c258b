"""Store the files that `test_moved.py` opens. Run it only as a new release, into a folder of that release's own.

python -m tests.released.write FOLDER
"""

import pickle
import sys
from pathlib import Path

import torch
import torchvision
from torch import nn

import torch_backprop as tb


def cnn(nn):
    block = torchvision.models.resnet.BasicBlock(4, 4)
    layers = nn.Conv2d(3, 4, 3), block, nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    return torch.nn.Sequential(*layers).eval()


def twins():
    layers = (
        tb.nn.Linear(8, 8),
        tb.nn.LayerNorm(8),
        tb.nn.TransformerEncoderLayer(8, 2, 8, activation=tb.nn.functional.gelu),
    )
    return nn.Sequential(tb.nn.Flatten(1, 2), *layers, tb.nn.GRU(8, 3)).eval()


def results(model, x):
    y = model(x)
    y = y[0] if isinstance(y, tuple) else y
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), list(model.parameters()))]


def public_names():
    """A model may hold any of these as an attribute."""
    ours = {**vars(tb.nn), **vars(tb.nn.functional)}
    ours = {name: each for name, each in ours.items() if not name.startswith("_")}
    return {name: each for name, each in ours.items() if getattr(each, "__module__", "").startswith("torch_backprop.")}


if __name__ == "__main__":
    torch.manual_seed(0)
    folder, x = Path(sys.argv[1]), torch.randn(2, 3, 8, 8)
    folder.mkdir()
    ruled = tb.convert(cnn(nn))
    handle = tb.use_rule(ruled, tb.rules.FeedbackAlignment(seed=3))
    models = {"converted": tb.convert(cnn(nn)), "twins": twins(), "ruled": ruled}
    for name, model in models.items():
        torch.save(model, folder / f"{name}.pt")
    torch.save({"weights": ruled.state_dict(), "rule": handle.state_dict()}, folder / "rule-state.pt")
    (folder / "names.pickle").write_bytes(pickle.dumps(public_names()))
    torch.save({"x": x, **{name: results(model, x) for name, model in models.items()}}, folder / "results.pt")
