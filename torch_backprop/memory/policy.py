"""The calls through which the core hands over the question of what to keep."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.function import Function, Kept
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state
from torch_backprop.core.variants import in_place
from torch_backprop.memory import backward, ledger, packing, pool, replay, saving, snapshots, writes

pack_saved, unpack_saved = packing.pack_saved, packing.unpack_saved
run_backward, deferred_saved = backward.run, backward.saved_tensors


def apply(op: type[Function], args: tuple[Any, ...], inplace: bool) -> Any:
    """Apply an op whose result needs a gradient."""
    if not inplace:
        return replay.apply(op, args, op.apply)
    return replay.apply(op, args, in_place(op).apply, inplace=True) if op.overwrites else replay.apply_over(op, args)


def before_write(tensor: Tensor) -> None:
    if paths.plain(tensor):
        ledger.before_write(tensor.untyped_storage())


def call_stock(function: Any, args: Sequence[Any], kwargs: dict[str, Any], replay: bool = True) -> Any:
    """Call one of PyTorch's own ops. In a watched pass its writes are announced, and it may save recipes too."""
    if state.watch is None or (getattr(function, "__name__", "") == "__get__" and function not in writes.ESCAPES):
        return function(*args, **kwargs)
    edits, least = writes.announce(function, args, kwargs), paths.replay_threshold()
    for arg in args if replay else ():
        if type(arg) is Tensor and arg.requires_grad and arg.numel() >= least:
            if paths.is_small(arg) or not paths.plain(arg):
                continue
            if not (torch.is_grad_enabled() and saving.available()):
                break
            kept = {} if edits else dict.fromkeys(map(id, args), Kept.ITSELF)
            y, saved = saving.with_hooks(function, args, kwargs, kept)
            for entry in saved:
                entry.settle(least)
            return y
    return function(*args, **kwargs)


def watched(inputs: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as a whole forward pass, under a mode that announces every write."""
    activations = [x for x in inputs if type(x) is Tensor and x.requires_grad and paths.plain(x)]
    watch = ledger.Watch([x.untyped_storage() for x in activations])

    def run() -> Any:
        result = with_attribute(state, "watch", watch, function, *args)
        watch.end()
        snapshots.complete(watch.snapshots)
        return result

    return pool.in_forward_pass(run)
