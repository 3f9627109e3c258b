"""The folder that a run writes to, and its checkpoints."""

import contextlib
import io
import itertools
import json
import os
import pickle
import re
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_backprop.training.errors import TrainingError

FORMAT = 1
CHECKPOINT, WEIGHTS, METRICS = "checkpoint.pt", "weights.pt", "metrics.json"
HOME = Path("runs")
_PAUSES = [0.01 * 2**doublings for doublings in range(10)]  # ten seconds in all


def quoted(folder: Path) -> str:
    """For a command that the user will paste. cmd.exe keeps single quotes, and both Windows shells take double ones."""
    if sys.platform != "win32":
        return shlex.quote(str(folder))
    return str(folder) if re.fullmatch(r"[\w.:\\/-]+", str(folder)) else f'"{folder}"'


def check_unused(folder: Path) -> None:
    if any(next(folder.glob(name), None) for name in (CHECKPOINT, WEIGHTS, METRICS, "events.out.*", "fold-*/*.pt")):
        raise TrainingError(f"{folder} already holds a run: choose another --out, or continue it with --resume")


def create(out: Path | None, name: str, resume: bool, folds: int | None) -> Path:
    """`out`, or else the first free one of runs/NAME-1, runs/NAME-2 and so on. An earlier run is never overwritten."""
    if out is not None:
        begun = checkpoints_in(out) if resume else []
        if not begun:
            check_unused(out)
        elif (begun[0].parent == out) != (folds is None):
            raise TrainingError(f"{out} was begun {'without' if folds else 'with'} folds")
        out.mkdir(parents=True, exist_ok=True)
        return out
    HOME.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):  # making it is the claim, so runs that start together stay apart
            (folder := HOME / f"{name}-{number}").mkdir()
            break
    return folder


def checkpoints_in(folder: Path) -> list[Path]:
    """The run's own, or one for each fold that has begun."""
    return [folder / CHECKPOINT] if (folder / CHECKPOINT).is_file() else sorted(folder.glob(f"fold-*/{CHECKPOINT}"))


def latest_unfinished() -> Path:
    unfinished = [folder for folder in HOME.glob("*") if checkpoints_in(folder) and not (folder / METRICS).exists()]
    if not unfinished:
        raise TrainingError(f"there is no unfinished run under {HOME}/: name one, as in --resume RUN")
    return max(unfinished, key=lambda folder: checkpoints_in(folder)[-1].stat().st_mtime)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Whenever the process or the power stops, the file has all of its old content or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _patiently(partial.replace, path)
    except OSError as error:
        raise TrainingError(f"cannot write {path}: {error.strerror}") from error
    finally:
        _remove(partial)


def _patiently(action: Callable[[Path], object], path: Path) -> None:
    """On Windows a file cannot be replaced while a virus scanner, an indexer or `predict` has it open."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            action(path)
            return
        time.sleep(pause)
    action(path)


def _remove(partial: Path) -> None:
    with contextlib.suppress(OSError):  # the next run tries again
        partial.unlink()


def remove_partial_files(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        _remove(path)


def save_tensors(path: Path, values: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # given a file, torch.save would hide a full disk in an error of its own
    torch.save(values, buffer)
    write_whole(path, buffer.getbuffer())


def save_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    write_whole(folder / METRICS, (json.dumps(metrics, indent=2) + "\n").encode())


def load_metrics(folder: Path) -> dict[str, Any] | None:
    """None until the run has finished."""
    return json.loads((folder / METRICS).read_text()) if (folder / METRICS).exists() else None


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    save_tensors(folder / CHECKPOINT, {"format": FORMAT, **state})


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, LookupError, OSError, pickle.UnpicklingError) as error:
        raise TrainingError(f"cannot read {path}: it is damaged, or is not a checkpoint") from error
    if not isinstance(state, dict) or "format" not in state:
        raise TrainingError(f"{path} is not a checkpoint of torch-backprop")
    if state["format"] != FORMAT:
        raise TrainingError(f"{path} has format {state['format']}, and this version reads {FORMAT}: upgrade it")
    return state


def load_checkpoints(folder: Path) -> list[dict[str, Any]]:
    if not (paths := checkpoints_in(folder)):
        raise TrainingError(f"{folder} holds no {CHECKPOINT}, so it is not the folder of a run")
    return [load_checkpoint(path) for path in paths]
