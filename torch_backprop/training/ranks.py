"""Running as one of several processes under torchrun. Alone, a process is rank 0 of 1."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_backprop.training.errors import TrainingError

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def number() -> int:
    return dist.get_rank() if count() > 1 else 0


def choose_device(name: str) -> torch.device:
    alone = int(os.environ.get("WORLD_SIZE", 1)) == count() == 1  # no back end joins processes on MPS
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.backends.mps.is_available() else "cpu"
    if name == "mps" and not torch.backends.mps.is_available():
        raise TrainingError("the device mps was asked for, but PyTorch finds no Apple GPU")
    if name == "mps" and not alone:
        raise TrainingError("several processes cannot share the device mps: run one, or pass --device cpu")
    if not name.startswith("cuda"):
        return torch.device(name)
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= gpus:
        raise TrainingError(f"the device cuda:{index} was asked for, but PyTorch finds {gpus or 'no'} GPU")
    return torch.device("cuda", index)


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Joins the other processes, if torchrun started several and the caller has not joined them already."""
    joins = int(os.environ.get("WORLD_SIZE", 1)) > count()
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if joins:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield
        if joins:  # after an error this would wait for the others, which torchrun is about to stop
            dist.destroy_process_group()


def gathered(value: T) -> list[T]:
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def on_first(function: Callable[[], T]) -> T:
    """Rank 0 runs the function while the others wait. All get its result, or its error."""
    outcome: Any = None
    try:
        outcome = function() if number() == 0 else None
    except (TrainingError, OSError) as error:
        outcome = error
    outcome = gathered(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def first_goes_first(function: Callable[[], T]) -> T:
    """Every rank runs the function, but only after rank 0 has, so that a download happens once."""
    results: list[T] = []
    on_first(lambda: results.append(function()))
    return results[0] if results else function()


def share(rows: Tensor) -> Tensor:
    """This rank's rows. Shares differ by at most one row, and none is repeated to even them out."""
    return rows.tensor_split(count())[number()]


def add_up(tensors: list[Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        dist.all_reduce(tensor)


def copy_from_first(tensors: list[Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(tensor, 0)
