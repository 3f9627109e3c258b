"""The folder that a run writes to."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch

from torch_backprop.training.errors import TrainingError


def check_unused(folder: Path) -> None:
    if any(next(folder.glob(pattern), None) for pattern in ("metrics.json", "weights.pt", "events.out.tfevents.*")):
        raise TrainingError(f"{folder} already holds a run: choose another --out")


def create(out: str | Path | None, name: str) -> Path:
    """`out`, or else the first free one of runs/NAME-1, runs/NAME-2 and so on. An earlier run is never overwritten."""
    if out is not None:
        folder = Path(out).expanduser()
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = next(path for number in itertools.count(1) if not (path := Path("runs", f"{name}-{number}")).exists())
    folder.mkdir(parents=True)
    return folder


def save(folder: Path, model: torch.nn.Module, metrics: dict[str, Any]) -> None:
    torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, folder / "weights.pt")
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
