"""Writing a recipe for a cheap op's output, binding it to memory that is held anyway, and running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import ledger, paths, private
from torch_backprop.core.function import Context, Function
from torch_backprop.core.layout import Layout, is_dense
from torch_backprop.core.ledger import Contents, Ingredient, Recipe, View, view_of

# Residual chains would otherwise replay the whole network for each layer. Past this many ops the tensor is stored,
# and later recipes start from it, so time stays linear in depth.
MAX_STEPS = 12

# An argument this many times smaller than the output (a norm's weight, a seed) is copied into the recipe.
_COPY_RATIO = 16


def write(op: type[Function], args: Sequence[Any], y: Tensor, known: Mapping[int, Contents | None]) -> None:
    """Note how to remake `y`. `known` has the arguments' contents by `id`, from before an in-place op changed them."""
    parts, small, depth = list(args), [], 1
    most = 1 if op.joins_inputs else max(y.numel() // _COPY_RATIO, 1)
    for slot, arg in enumerate(args):
        if not isinstance(arg, Tensor):
            continue
        if arg is not y and arg.numel() <= most:
            small.append(slot)
            continue
        contents = known.get(id(arg))
        if contents is None and arg is not y and paths.plain(arg) and (op.joins_inputs or ledger.is_held(arg)):
            contents = ledger.watch(arg)
        if contents is None:
            return
        parts[slot] = Ingredient(contents, view_of(arg))
        if contents.recipe:
            depth = max(depth, 1 + contents.recipe.depth)
    if depth > MAX_STEPS or not (paths.plain(y) and is_dense(y) and y.untyped_storage().nbytes() == y.nbytes):
        return
    if output := ledger.watch(y):
        for slot in small:
            parts[slot] = (args[slot].detach() if args[slot].requires_grad else args[slot]).clone()
        output.recipe = Recipe(op, parts, view_of(y), depth)


class Plan(NamedTuple):
    """A recipe bound to real memory, which it keeps alive."""

    view: View
    source: Tensor | Recipe  # a snapshot, or a recipe whose ingredients are plans
    steps: int
    dtype: torch.dtype

    def tensors(self) -> Iterator[Tensor]:
        for part in self.source.args if isinstance(self.source, Recipe) else (self.source,):
            if isinstance(part, Plan):
                yield from part.tensors()
            elif isinstance(part, Tensor):
                yield part

    def run(self) -> Tensor:
        if not isinstance(self.source, Recipe):
            return self.source.as_strided(*self.view)
        for shortcut in shortcuts if self.steps > 1 else ():
            if (found := shortcut(self)) is not NotImplemented:
                return found
        whole = _run(self.source)
        return whole if self.view == self.source.view else whole.as_strided(*self.view)


shortcuts: list[Callable[[Plan], Tensor]] = []
"""Faster ways to run a plan of several steps, which may decline. The kernels add theirs."""


def plan(tensor: Tensor, contents: Contents) -> Plan | None:
    """How to remake `tensor` from memory that is held anyway, if that is possible in few enough steps."""
    return _bind(Ingredient(contents, view_of(tensor)), MAX_STEPS, adopt=False) if contents.recipe else None


def _bind(ingredient: Ingredient, steps: int, adopt: bool) -> Plan | None:
    contents, view = ingredient
    snapshot = contents.existing_snapshot()
    if snapshot is None and (held := contents.held_tensor()) is not None:
        snapshot = contents.snapshot(held)
    if snapshot is not None:
        return Plan(view, snapshot, 0, contents.dtype)
    if contents.recipe and steps > 0 and (bound := _bind_recipe(contents.recipe, view, contents.dtype, steps)):
        return bound
    live = contents.live_tensor() if adopt else None
    if live is not None and live.untyped_storage().nbytes() == live.nbytes:  # a slice would keep its whole base alive
        return Plan(view, contents.snapshot(live), 0, contents.dtype)
    return None


def _bind_recipe(recipe: Recipe, view: View, dtype: torch.dtype, steps: int) -> Plan | None:
    args, used = list(recipe.args), 1
    for slot, arg in enumerate(args):
        if type(arg) is Ingredient:
            bound = _bind(arg, steps - used, recipe.op.joins_inputs)
            if bound is None:
                return None
            args[slot], used = bound, used + bound.steps
    return Plan(view, Recipe(recipe.op, args, recipe.view, recipe.depth), used, dtype)


def _run(recipe: Recipe) -> Tensor:
    args, first = list(recipe.args), recipe.args[0]
    plans = [(-arg.steps, slot) for slot, arg in enumerate(args) if type(arg) is Plan]
    for _, slot in sorted(plans):  # longest first, for the fewest live temporaries
        args[slot] = args[slot].run()
    ctx = Context((False,) * len(args))
    if type(first) is Plan and first.steps and first.view == recipe.view:
        ctx.destination = args[0]
    y = recipe.op.forward(ctx, *args)
    if view_of(y) == recipe.view:
        return y
    if y.storage_offset() or not Layout(*recipe.view[:2]).matches(y):
        return y.new_empty_strided(*recipe.view[:2]).copy_(y)
    return y.as_strided(*recipe.view)


def replay(bound: Plan) -> Tensor:
    if not (torch.is_grad_enabled() or private.autocast_active()):
        return bound.run()
    with torch.no_grad(), torch.autocast(next(bound.tensors()).device.type, enabled=False):  # as in the first run
        return bound.run()
