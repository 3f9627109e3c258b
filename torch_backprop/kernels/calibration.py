"""Choosing between our kernel and the library by timing both, once for each machine.

The choices are kept in a file, because the two round differently, and a run that is repeated should give the same bits.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from torch_backprop.core import devices, private
from torch_backprop.core.interrupts import with_saved_tensor_hooks
from torch_backprop.core.state import state
from torch_backprop.kernels.failures import Postponed

Contenders = tuple[Callable[[], object], Callable[[], object]]  # ours, and the library's

_ROUNDS, _SECONDS = 9, 0.15  # at most, once there have been three rounds
_QUEUED = 8  # calls in a row on an accelerator, so that waiting for it counts for little
_SETTINGS = ("ATEN_", "MKL_", "ONEDNN_", "DNNL_", "OPENBLAS_", "VECLIB_", "LD_PRELOAD", "NUMBA_CPU", "NUMBA_BOUNDS")

choices: dict[str, bool] = {}
"""Those that this process goes by. A checkpoint carries them, for a run that resumes in a new container."""


def file() -> Path:
    """Beside PyTorch's own downloads, so `TORCH_HOME` moves it."""
    return Path(torch.hub.get_dir()).parent / "torch-backprop" / "choices.json"


@functools.cache
def _machine(hardware: str) -> str:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    description = f"{platform.system()} {hardware} {torch.__version__} {torch.__config__.show()} {settings}"
    return hashlib.sha256(description.encode(errors="replace")).hexdigest()[:12]


def _stored() -> dict[str, bool]:
    try:
        return {name: bool(choice) for name, choice in json.loads(file().read_text()).items()}
    except (OSError, ValueError, AttributeError):  # there is none yet, or it is damaged
        return {}


def _store(key: str, choice: bool) -> bool:
    """Of processes that measure at once, all go by the first to finish."""
    with contextlib.suppress(OSError):  # with nowhere to write, each process measures for itself
        file().parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file().with_suffix(".lock"), timeout=10):
            stored, partial = _stored(), file().with_suffix(".partial")
            choice = stored.setdefault(key, choice)
            partial.write_text(json.dumps(stored, indent=0, sort_keys=True))
            partial.replace(file())
    return choice


def ours_wins(hardware: str, name: str, device: torch.device, slack: float, prepare: Callable[[], Contenders]) -> bool:
    """Does ours take at most `slack` times as long? It is above 1 where ours also saves memory."""
    key = f"{_machine(hardware)} {name}"
    if key not in choices:
        if (choice := _stored().get(key)) is None:
            with apart(device):
                choice = _store(key, time_ratio(prepare, device) <= slack)
        choices.setdefault(key, choice)
    if not choices[key]:
        state.lost_trial = True
    return choices[key]


def time_ratio(prepare: Callable[[], Contenders], device: torch.device) -> float:
    """They take turns, and the best time of each counts, since other work can only slow one down."""
    contenders, best = prepare(), [math.inf, math.inf]
    for run in contenders:  # compiles it
        run()
    deadline = time.perf_counter() + _SECONDS
    for number in range(_ROUNDS):
        for slot, run in enumerate(contenders):
            devices.synchronize(device)
            start = time.perf_counter()
            for _ in range(1 if device.type == "cpu" else _QUEUED):
                run()
            devices.synchronize(device)
            best[slot] = min(best[slot], time.perf_counter() - start)
        if number >= 2 and time.perf_counter() > deadline:
            break
    return best[0] / best[1]


@contextlib.contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """A trial runs in the middle of the program's step. It sees nothing of that, and leaves no trace."""
    if devices.is_capturing(device):
        raise Postponed
    with contextlib.ExitStack() as stack:
        for name in (
            "tape",
            "chain",
            "destination",
            "watch",
            "forward_pool",
            "rules",
            "audit",
            "deferring",
            "observer",
        ):
            stack.enter_context(state.changed(name, None))
        stack.enter_context(state.changed("stock_rounding", False))
        stack.enter_context(devices.forked_generators([device]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.no_grad())
        try:
            yield
        except torch.OutOfMemoryError:  # the step itself may still fit
            raise Postponed from None


def both_passes(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Callable[[], object]:
    """What runs the function and its backward pass, on copies of the arguments."""

    def copy(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_(x.is_floating_point() and (x.requires_grad or x is args[0]))

    given = private.map_tensors(copy, args)
    sources = [x for x in private.tensor_leaves(given) if x.requires_grad]

    def run() -> object:
        with torch.enable_grad():
            y = private.tensor_leaves(function(*given, **kwargs))[0]
        return torch.autograd.grad(y, sources, y.detach(), allow_unused=True)

    # The program's own hooks, such as a checkpoint's, must not see what is saved.
    return lambda: with_saved_tensor_hooks(lambda x: x.detach(), lambda x: x, run, (), {})
