"""Writing a recipe for a cheap op's output, binding it to memory that is held anyway, and running it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import ledger, paths, private
from torch_backprop.core.function import Context, Function
from torch_backprop.core.layout import Layout, is_dense
from torch_backprop.core.ledger import Contents, Ingredient, Recipe, View

# Residual chains would otherwise replay the whole network for each layer. Past this many ops the tensor is stored,
# and later recipes start from it, so time stays linear in depth.
MAX_STEPS = 12

# An argument this many times smaller than the output (a norm's weight, a seed) is copied into the recipe.
_COPY_RATIO = 16


def write(op: type[Function], args: Sequence[Any], y: Tensor, known: Mapping[int, Contents]) -> None:
    """Note how to remake `y`. `known` has the arguments' contents by `id`, from before an in-place op changed them."""
    if not (is_dense(y) and y.storage_offset() == 0 and y.untyped_storage().nbytes() == y.nbytes):
        return
    parts, depth = list(args), 1
    for slot, arg in enumerate(args):
        if not isinstance(arg, Tensor) or _is_small(arg, y, op):
            continue
        contents = known.get(id(arg))
        if contents is None and arg is not y and paths.plain(arg) and (op.joins_inputs or ledger.holders_of(arg)):
            contents = ledger.watch(arg)
        if contents is None:
            return
        parts[slot] = Ingredient(contents, View.of(arg))
        depth = max(depth, 1 + contents.recipe.depth if contents.recipe else 1)
    if depth <= MAX_STEPS and (output := ledger.watch(y)):
        copied = tuple(part.detach().clone() if isinstance(part, Tensor) else part for part in parts)
        output.recipe = Recipe(op, copied, Layout(tuple(y.shape), y.stride()), depth)


def _is_small(arg: Tensor, y: Tensor, op: type[Function]) -> bool:
    return arg is not y and (arg.numel() <= 1 or (not op.joins_inputs and arg.numel() * _COPY_RATIO <= y.numel()))


class Plan(NamedTuple):
    """A recipe bound to real memory, which it keeps alive."""

    view: View
    source: Tensor | Recipe  # a snapshot, or a recipe whose ingredients are plans
    steps: int

    def tensors(self) -> Iterator[Tensor]:
        for part in self.source.args if isinstance(self.source, Recipe) else (self.source,):
            if isinstance(part, Plan):
                yield from part.tensors()
            elif isinstance(part, Tensor):
                yield part

    def run(self) -> Tensor:
        storage = _run(self.source) if isinstance(self.source, Recipe) else self.source
        return storage.as_strided(*self.view)


def plan(tensor: Tensor, contents: Contents) -> Plan | None:
    """How to remake `tensor` from memory that is held anyway, if that is possible in few enough steps."""
    return _bind(Ingredient(contents, View.of(tensor)), MAX_STEPS, adopt=False) if contents.recipe else None


def _bind(ingredient: Ingredient, steps: int, adopt: bool) -> Plan | None:
    contents, view = ingredient
    snapshot = contents.existing_snapshot()
    if snapshot is None and (held := contents.held_tensor()) is not None:
        snapshot = contents.snapshot(held)
    if snapshot is not None:
        return Plan(view, snapshot, 0)
    if contents.recipe and steps > 0 and (bound := _bind_recipe(contents.recipe, view, steps)):
        return bound
    live = contents.live_tensor() if adopt else None
    if live is not None and live.untyped_storage().nbytes() == live.nbytes:  # a slice would keep its whole base alive
        return Plan(view, contents.snapshot(live), 0)
    return None


def _bind_recipe(recipe: Recipe, view: View, steps: int) -> Plan | None:
    args, used = list(recipe.args), 1
    for slot, arg in enumerate(args):
        if isinstance(arg, Ingredient):
            bound = _bind(arg, steps - used, recipe.op.joins_inputs)
            if bound is None:
                return None
            args[slot], used = bound, used + bound.steps
    return Plan(view, recipe._replace(args=tuple(args)), used)


def _run(recipe: Recipe) -> Tensor:
    args = list(recipe.args)
    plans = [(slot, arg) for slot, arg in enumerate(args) if isinstance(arg, Plan)]
    for slot, part in sorted(plans, key=lambda pair: -pair[1].steps):  # longest first, for the fewest live temporaries
        args[slot] = part.run()
    ctx, first = Context((False,) * len(args)), recipe.args[0]
    if isinstance(first, Plan) and first.steps and first.view == (*recipe.layout, 0):
        ctx.destination = args[0]
    y = recipe.op.forward(ctx, *args)
    if not recipe.layout.matches(y) or y.storage_offset():
        y = y.new_empty_strided(*recipe.layout).copy_(y)
    return y


def replay(bound: Plan) -> Tensor:
    with torch.no_grad():
        if not private.autocast_active():
            return bound.run()
        with torch.autocast(next(bound.tensors()).device.type, enabled=False):  # as in the first run
            return bound.run()
