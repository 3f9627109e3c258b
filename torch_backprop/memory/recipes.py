"""Writing a recipe for a cheap op's output, binding it to memory that is held anyway, and running it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import devices, extensions, paths, private
from torch_backprop.core.function import Function, run_forward
from torch_backprop.core.interrupts import without_autocast, without_gradients
from torch_backprop.core.layout import Layout, is_dense
from torch_backprop.core.state import state
from torch_backprop.memory import ledger, pool, snapshots
from torch_backprop.memory.ledger import Contents, Recipe, Source, View, view_of

# Residual chains would otherwise replay the whole network for each layer. Past this many ops the tensor is stored,
# and later recipes start from it, so time stays linear in depth.
MAX_STEPS = 12
_LAUNCH_STEPS = 4  # what an op counts for on an accelerator, if it needs a launch of its own

# An argument this many times smaller than the output (a norm's weight, a seed) is copied into the recipe.
_COPY_RATIO = 16


def write(op: type[Function], args: Sequence[Any], y: Tensor, known: Mapping[int, Contents | None]) -> None:
    """Note how to remake `y`. `known` has the arguments' contents by `id`, from before an in-place op changed them."""
    if not (y.is_cpu or _is_in_step(y)):
        return
    if private.autocast_active() and torch.is_autocast_enabled(devices.type_of(y)):  # it will be off in a replay
        return
    cost = _LAUNCH_STEPS if paths.accelerated(y) and not extensions.is_chained(op, y) else 1
    parts, small, ingredients, depth = list(args), [], [], cost
    most = 1 if op.joins_inputs else max(y.numel() // _COPY_RATIO, 1)
    for slot, arg in enumerate(args):
        if not isinstance(arg, Tensor):
            continue
        if arg is not y and arg.numel() <= most:
            small.append(slot)
            continue
        contents = known.get(id(arg))
        if contents is None and arg is not y and paths.plain(arg) and (op.joins_inputs or ledger.is_held(arg)):
            contents = ledger.enter(arg)
        if contents is None:
            return
        parts[slot] = contents, view_of(arg)
        ingredients.append(slot)
        if contents.recipe:
            depth = max(depth, cost + contents.recipe.depth)
    if depth > MAX_STEPS or not (paths.plain(y) and is_dense(y) and y.untyped_storage().nbytes() == y.nbytes):
        return
    if output := ledger.enter(y):
        for slot in small:
            parts[slot] = snapshots.take(args[slot])
        output.recipe = Recipe(op, parts, view_of(y), cost, depth, tuple(ingredients))


def _is_in_step(tensor: Tensor) -> bool:
    """On an accelerator, replay needs a watched pass, since trying a plan would stall the device.

    It also keeps to the stream that the pass began on. Another would read memory that was never recorded for it.
    """
    if state.watch is None:
        return False
    return not tensor.is_cuda or private.current_stream(tensor.get_device()) in state.watch.streams


class Plan(NamedTuple):
    """A recipe bound to real memory, which it keeps alive."""

    view: View
    source: Source | Recipe  # a recipe's ingredients are plans
    steps: int
    dtype: torch.dtype
    watched: bool  # no write can have gone unnoticed since its first step ran
    contents: Contents | None = None  # that the recipe makes

    def tensors(self) -> Iterator[Tensor]:
        for part in self.source.args if isinstance(self.source, Recipe) else (self.source.tensor,):
            if isinstance(part, Plan):
                yield from part.tensors()
            elif isinstance(part, Tensor):
                yield part

    def first_tensor(self) -> Tensor:
        source = self.source
        while isinstance(source, Recipe):
            if not source.ingredients:
                return next(self.tensors())
            source = source.args[source.ingredients[0]].source
        return source.tensor

    def is_whole_temporary(self) -> bool:
        """May whoever runs it write over the result?"""
        return isinstance(self.source, Recipe) and self.view == self.source.view and not self.is_saved_join()

    def is_saved_join(self) -> bool:
        """A norm saves a concatenation, and the next layer a recipe that starts from it. One replay serves both."""
        if not (self.contents and isinstance(self.source, Recipe) and self.source.op.joins_inputs):
            return False
        return any(getattr(each(), "contents", None) is self.contents for each in tuple(self.contents.holders))

    def as_ingredient(self) -> Tensor:
        tensor = self.run()
        if self.is_saved_join() and private.backward_pass_number() >= 0 and (backward := pool.current_pool()):
            backward.joined = {(self.contents, self.view): tensor}
        return tensor

    def run(self) -> Tensor:
        if not isinstance(self.source, Recipe):
            return self.source.read(self.view)
        whole = extensions.run_chain(self, False)
        whole = _run(self.source, self.dtype) if whole is NotImplemented else whole
        return whole if self.view == self.source.view else whole.as_strided(*self.view)


def plan(tensor: Tensor, contents: Contents) -> Plan | None:
    """How to remake `tensor` from memory that is held anyway, if that is possible in few enough steps.

    Outside a watched forward pass, `.data` or NumPy may have changed anything on the way, so the plan is tried first.
    """
    possible = contents.recipe and (tensor.is_cpu or _is_in_step(tensor))
    bound = _bind(contents, view_of(tensor), MAX_STEPS, False) if possible else None
    if bound is None or not bound.steps:
        return None
    return bound if bound.watched or (tensor.is_cpu and torch.equal(replay(bound), tensor)) else None


def _bind(contents: Contents, view: View, steps: int, adopt: bool) -> Plan | None:
    watched = contents.watch is not None and contents.watch is state.watch
    source = contents.existing_source() or (contents.source(contents.held_tensor()) if contents.holders else None)
    if source is None and (recipe := contents.recipe) and steps > 0:
        op, args, whole, used, depth, ingredients = recipe
        args, all_watched = list(args), watched
        for slot in ingredients:
            if (bound := _bind(args[slot][0], args[slot][1], steps - used, op.joins_inputs)) is None:
                break
            args[slot], used, all_watched = bound, used + bound.steps, all_watched and bound.watched
        else:
            return Plan(
                view,
                Recipe(op, args, whole, recipe.cost, depth, ingredients),
                used,
                contents.dtype,
                all_watched,
                contents,
            )
    live = contents.live_tensor() if source is None and adopt and watched else None
    if live is not None and live.untyped_storage().nbytes() == live.nbytes:  # a slice would keep its whole base alive
        source = contents.source(live)
    return None if source is None or not source.is_intact() else Plan(view, source, 0, contents.dtype, watched)


def _run(recipe: Recipe, dtype: torch.dtype) -> Tensor:
    args, first = list(recipe.args), recipe.args[0]
    plans = [(-args[slot].steps, slot) for slot in recipe.ingredients]
    for _, slot in sorted(plans):  # longest first, for the fewest live temporaries
        args[slot] = args[slot].as_ingredient()
    spare = type(first) is Plan and first.is_whole_temporary() and first.view == recipe.view and first.dtype is dtype
    y, _ = run_forward(recipe.op.promised_forward, args, out=args[0] if spare else None)
    y = y if y.dtype is dtype else y.to(dtype)  # in place, the op rounded to its first argument's dtype
    if view_of(y) == recipe.view:
        return y
    if y.storage_offset() or not Layout(*recipe.view[:2]).matches(y):
        return y.new_empty_strided(*recipe.view[:2]).copy_(y)
    return y.as_strided(*recipe.view)


def replay(bound: Plan) -> Tensor:
    """A Function's `forward` runs without gradients, and ours without autocast."""
    if private.autocast_active():
        return without_autocast(bound.first_tensor().device.type, without_gradients, bound.run)
    return without_gradients(bound.run) if torch.is_grad_enabled() else bound.run()
