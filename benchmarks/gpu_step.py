"""One step's share of `gpu.py`. It compiles beside other processes, and is timed once its input is closed."""

import contextlib
import importlib.util
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.contenders import Step, prepare
from benchmarks.everyday import EVERYDAY
from benchmarks.memory import measure
from benchmarks.timing import interleaved
from benchmarks.workloads import WORKLOADS, placed

CONTENDERS = ("eager", "channels-last", "compile", *["liger"] * bool(importlib.util.find_spec("liger_kernel")), "ours")
MODES = {"float32": "train", "bfloat16": "bfloat16"}
READY = "ready"

# How many times the CPU's batch fills a GPU. Stock PyTorch then needs about 5 GiB in float32.
_BATCHES = {
    "mlp": 128,
    "mnist_cnn": 32,
    "vgg": 16,
    "resnet18": 8,
    "transformer": 16,
    "lstm": 16,
    "llama": 2,
    "llama_lora": 2,
}
_USUAL_BATCHES = 8


class OutOfTime(BaseException):
    pass


def _raise(*_: object) -> None:
    raise OutOfTime


@contextlib.contextmanager
def attempt(what: str, deadline: float | None = None) -> Iterator[None]:
    """A contender that fails, or that has not compiled in time, is left out."""
    alarm = deadline is not None and hasattr(signal, "alarm")
    try:
        if alarm:
            signal.signal(signal.SIGALRM, _raise)
            signal.alarm(max(int(deadline - time.time()), 1))
        yield
    except (Exception, OutOfTime):
        print(f"{what} is left out", traceback.format_exc(limit=-6))
    finally:
        if alarm:
            signal.alarm(0)
        torch.cuda.empty_cache()


def without_races(device: str) -> Any:
    """All of our kernels compile, and none is timed against PyTorch's op until the GPU is quiet."""
    return mock.patch.dict(os.environ, {"TORCH_BACKPROP_KERNELS": "always"} if device == "cuda" else {})


def main(name: str, device: str, batches: int, deadline: float) -> None:
    torch.manual_seed(0)
    batches *= _BATCHES.get(name, _USUAL_BATCHES) if device == "cuda" else 1
    built = placed((WORKLOADS | EVERYDAY)[name](), device, batches)
    steps: dict[str, dict[str, Step]] = {mode: {} for mode in MODES}
    for contender in sorted(CONTENDERS, key="compile".__eq__):
        for mode in reversed(MODES):
            with attempt(f"{contender} in {mode}", deadline if contender == "compile" else None), without_races(device):
                if step := prepare(contender, *built, MODES[mode]):
                    steps[mode][contender] = step
                    step.model.zero_grad()
    print(READY)
    sys.stdin.read()
    for mode, ready in steps.items():
        with attempt(mode):
            for step in ready.values():
                step()
            seconds = interleaved(ready, 1.5, least=5 if device == "cuda" else 1)
            sizes = {each: measure(ready[each], device) for each in ("eager", "ours") if each in ready}
            print(json.dumps({"mode": mode, "seconds": seconds, "bytes": sizes}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
