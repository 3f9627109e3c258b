"""`summary`: whose backward runs in each layer, the memory that it holds, and where the time goes."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from torch_backprop.core import Function, private, routing
from torch_backprop.core.state import state
from torch_backprop.inspection.graph import is_plumbing, new_nodes, op_names
from torch_backprop.inspection.isolation import isolated, tensors_in
from torch_backprop.inspection.timing import OpTime, times

_MOST_ROWS, _MOST_OPS = 80, 12  # that are printed


@dataclass
class Row:
    """One call of a layer, or the functional calls that a container makes between two of its layers."""

    layer: str
    kind: str
    shape: tuple[int, ...] | None
    backward: str  # "ours", "PyTorch", "mixed", "custom", "view" or "none"
    held: int
    stock_held: int = 0


@dataclass(repr=False)
class Summary:
    rows: list[Row]
    ops: list[OpTime] = field(default_factory=list)

    @property
    def held(self) -> int:
        return sum(row.held for row in self.rows)

    @property
    def stock_held(self) -> int:
        return sum(row.stock_held for row in self.rows)

    def __repr__(self) -> str:
        return "\n\n".join([self._layers(), *([self._times()] if self.ops else [])])

    def _layers(self) -> str:
        table = [("Layer", "Output shape", "Backward", "Held", "Stock holds")]
        for (_, layer, kind, shape, backward), rows in _folded(self.rows).items():
            name = (f"{layer} ({kind})" if layer else kind) + f" x{len(rows)}" * (len(rows) > 1)
            held, stock = sum(row.held for row in rows), sum(row.stock_held for row in rows)
            table.append((name, "" if shape is None else str(shape), backward, _bytes(held), _bytes(stock)))
        share = f" ({self.held / self.stock_held:.2f} of stock)" if self.stock_held else ""
        return _table([*table, (f"Total{share}", "", "", _bytes(self.held), _bytes(self.stock_held))], "<<<>>")

    def _times(self) -> str:
        total, stock = sum(op.seconds for op in self.ops), sum(op.stock_seconds for op in self.ops)
        table, shown = [("Op", "Calls", "Runs on", "Why", "Share", "ms", "Stock, ms")], self.ops[:_MOST_OPS]

        def line(name: str, ops: list[OpTime], runs_on: str = "", why: str = "") -> tuple[str, ...]:
            calls, ours, theirs = map(sum, zip(*[(op.calls, op.seconds, op.stock_seconds) for op in ops], strict=True))
            return name, str(calls), runs_on, why, f"{ours / total:.0%}", f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}"

        lines = [line(op.op, [op], op.runs_on, op.why) for op in shown]
        lines += [line("others", self.ops[_MOST_OPS:])] if self.ops[_MOST_OPS:] else []
        return _table([*table, *lines, line(f"Total ({stock / total:.2f}x stock's speed)", self.ops)], "<><<>>>")


def _folded(rows: list[Row]) -> dict[tuple[Any, ...], list[Row]]:
    """A long table is folded over the numbers in its layers' names, and then over the names and shapes too."""
    ways: list[Callable[[int, Row], tuple[Any, ...]]] = [
        lambda at, row: (at, row.layer, row.kind, row.shape, row.backward),
        lambda at, row: (0, re.sub(r"(?<![^.])\d+(?![^.])", "*", row.layer), row.kind, row.shape, row.backward),
        lambda at, row: (0, "", row.kind, None, row.backward),
    ]
    for way in ways:
        groups = collections.defaultdict(list)
        for at, row in enumerate(rows):
            groups[way(at, row)].append(row)
        if len(groups) <= _MOST_ROWS:
            break
    return groups


def _table(table: Sequence[tuple[str, ...]], sides: str) -> str:
    """The first row is the heading, and the last the total."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
        for row in table
    ]
    rule = "-" * len(lines[0])
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1]])


def _bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def summary(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Summary:
    """Run a few steps, as the model is and on PyTorch's own ops. Tabulate each layer's memory, and each op's time.

    A storage counts once, for the first layer that holds it. Parameters, buffers and the inputs do not count. The
    model, the inputs and the random generators are left as they were.
    """
    rows = _survey(model, inputs, keywords)
    with state.changed("stock_only", True):
        stock_rows = _survey(model, inputs, keywords)
    for key, stock in stock_rows.items():
        rows.setdefault(key, Row(stock.layer, stock.kind, stock.shape, "none", 0)).stock_held = stock.held
    shown = [row for row in rows.values() if row.backward != "none" or row.stock_held or row.shape is not None]
    return Summary(shown, times(model, inputs, keywords))


@dataclass
class _Survey:
    """Gives each graph node to the innermost module that was running when it was made."""

    names: dict[nn.Module, str]
    counted: set[int]
    hooked: list[Any]  # what replay has saved since the last row
    alive: list[torch.UntypedStorage] = field(default_factory=list)
    rows: dict[tuple[str, int], Row] = field(default_factory=dict)
    seen: set[Node] = field(default_factory=set)
    running: list[nn.Module] = field(default_factory=list)
    events: dict[str, int] = field(default_factory=dict)
    leaves: list[bool] = field(default_factory=list)

    def enter(self, module: nn.Module, args: Any, keywords: Any) -> None:
        if self.running:
            self.leaves[-1] = False
            self._claim(self.running[-1], (args, keywords), whole_layer=False)
        self.running.append(module)
        self.leaves.append(True)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._claim(self.running.pop(), output, whole_layer=self.leaves.pop())

    def _claim(self, module: nn.Module, values: Any, whole_layer: bool) -> None:
        name, tensors = self.names[module], list(tensors_in(values))
        self.events[name] = event = self.events.get(name, 0) + 1
        nodes = new_nodes(tensors, self.seen)
        working = [node for node in nodes if not is_plumbing(node)]
        if whole_layer or working:
            kind = type(module).__name__ if whole_layer else op_names(working)
            owners = {_owner(node) for node in working}
            backward = owners.pop() if len(owners) == 1 else "mixed" if owners else "view" if nodes else "none"
            shape = tuple(tensors[0].shape) if tensors and not tensors[0].is_nested else None
            self.rows[name, event] = Row(name, kind, shape, backward, routing.unrouted(self._newly_held, nodes))

    def _newly_held(self, nodes: list[Node]) -> int:
        tensors = [tensor for node in nodes for tensor in private.stored_tensors(node)]
        tensors += [tensor for entry in self.hooked if (saved := entry()) for tensor in saved.tensors()]
        self.hooked.clear()
        storages = {address: each.untyped_storage() for each in tensors if (address := _address(each)) is not None}
        held = sum(storage.nbytes() for address, storage in storages.items() if address not in self.counted)
        self.counted.update(storages)
        self.alive += storages.values()  # or a later tensor could get a counted address
        return held


def _address(tensor: Tensor) -> int | None:
    if tensor.layout is not torch.strided or not private.has_own_memory(tensor):
        return None
    return private.storage_handle(tensor.untyped_storage())


def _owner(node: Node) -> str:
    function = private.function_of(node)
    return "PyTorch" if function is None else "ours" if issubclass(function, Function) else "custom"


def _survey(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[tuple[str, int], Row]:
    with (
        isolated(model, (inputs, keywords)) as (inputs, keywords),
        torch.enable_grad(),
        contextlib.ExitStack() as hooks,
    ):
        given = list(itertools.chain(model.parameters(), model.buffers(), tensors_in((inputs, keywords))))
        names = {module: name for name, module in model.named_modules()}
        survey = _Survey(
            names, {_address(tensor) or 0 for tensor in given}, hooks.enter_context(state.changed("audit", []))
        )
        survey.seen.update(tensor.grad_fn for tensor in given if tensor.grad_fn is not None)
        for module in survey.names:
            hooks.enter_context(module.register_forward_pre_hook(survey.enter, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(survey.leave))
        model(*inputs, **keywords)
    return survey.rows
