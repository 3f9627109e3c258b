"""Each sample's gradient, from one backward pass: a rule notes every layer's x and dy, and leaves out the sum.

A spare sample joins the batch, and gets no loss. Wherever its dy is not exactly 0, the layer mixes samples or its batch
is not where we think, and a result would be silently wrong.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from torch_backprop.core import private
from torch_backprop.inspection.graph import new_nodes
from torch_backprop.rules import sample_formulas
from torch_backprop.rules.base import Call, Rule
from torch_backprop.rules.families import WEIGHTED, family
from torch_backprop.rules.handle import bind
from torch_backprop.rules.interception import Use
from torch_backprop.rules.sample_formulas import Samples

LossFunction = Callable[..., Tensor]
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm1d, nn.InstanceNorm1d)


def per_sample_gradients(model: nn.Module, loss: LossFunction, inputs: Any, targets: Any = None) -> dict[str, Tensor]:
    """For each parameter that needs one, (N, *its shape): each sample's gradient of `loss(model(x), target)`.

    `inputs` is a tensor or a tuple of them, with the batch first. `.grad` is not touched.
    """
    collector = _collect(model, loss, inputs, targets, norms_only=False)
    return {
        name: collector.gradients[each].to(each.dtype)
        if each in collector.gradients
        else each.new_zeros(collector.count, *each.shape)
        for name, each in model.named_parameters()
        if each.requires_grad
    }


def per_sample_norms(model: nn.Module, loss: LossFunction, inputs: Any, targets: Any = None) -> Tensor:
    """(N,): the norm of each sample's gradient over all the parameters, which is not built where that is cheaper."""
    collector = _collect(model, loss, inputs, targets, norms_only=True)
    return functools.reduce(torch.add, [*collector.squares, *map(_squares, collector.gradients.values())]).sqrt()


def _squares(gradients: Tensor) -> Tensor:
    dtype = torch.promote_types(gradients.dtype, torch.float32)
    return torch.linalg.vector_norm(gradients.reshape(len(gradients), -1), dim=1, dtype=dtype).square()


class _Collector(Rule):
    layers = (*WEIGHTED, nn.Embedding, *_NORMS)

    def __init__(self, count: int, norms_only: bool) -> None:
        self.count, self.norms_only = count, norms_only
        self.gradients: dict[Tensor, Tensor] = {}
        self.squares: list[Tensor] = []
        self.uses: Counter[Tensor] = Counter()

    def backward(self, call: Call, dy: Tensor) -> Tensor | None:
        if family(call.op.__name__) != "embedding":
            return call.input_gradient(dy)
        self._note(
            call.args[0],
            sample_formulas.embedding(*self._batch_first(call, dy, call.args[1], dy.dim() - 1), call.args[2]),
        )
        return None

    def parameter_gradients(self, call: Call, dy: Tensor) -> tuple[Tensor | None, ...]:
        for slot, samples in enumerate(self._formulas(call, dy), start=1):
            if call.ctx.needs_input_grad[slot]:
                self._note(call.args[slot], samples)
        return ()

    def _formulas(self, call: Call, dy: Tensor) -> list[Samples]:
        kind, x = family(call.op.__name__), call.x
        if kind == "linear":
            return sample_formulas.linear(*self._batch_first(call, dy, x, dy.dim() - 1))
        if kind in ("conv", "convtranspose"):
            x, dy = self._batch_first(call, dy, x, 0)
            sides = (x, dy) if kind == "conv" else (dy, x)
            return [
                sample_formulas.convolution(*sides, call.weight.shape, call.ctx.geometry),
                sample_formulas.channel_sums(dy),
            ]
        mean, rstd, scheme = call.args[3:6]
        z, over_rows = (x if mean is None else x - mean) * rstd, kind in ("layernorm", "rmsnorm")
        z, dy = self._batch_first(call, dy, z, len(scheme.shared) if over_rows else 0)
        return sample_formulas.norm(z, dy, tuple(range(dy.dim() - len(scheme.dims))) if over_rows else scheme.shared)

    def _batch_first(self, call: Call, dy: Tensor, x: Tensor, row_dims: int) -> tuple[Tensor, Tensor]:
        """x and dy without the spare sample. The batch may be any of the `row_dims`, or folded into the first."""
        for moved_x, moved_dy in self._arrangements(x, dy, row_dims):
            if len(moved_dy) == self.count + 1 and not moved_dy[-1].nan_to_num().any():
                return moved_x[:-1].detach(), moved_dy[:-1]
        raise ValueError(
            f"{call.layer.name or 'the model'} does not keep the {self.count} samples apart (its output is "
            f"{tuple(dy.shape)} with one more). Give it an input for each sample, as by `expand`, and let nothing "
            "after it mix samples."
        )

    def _arrangements(self, x: Tensor, dy: Tensor, row_dims: int) -> Iterator[tuple[Tensor, Tensor]]:
        for dim in range(max(row_dims, 1) if dy.dim() > 1 else 0):
            yield x.movedim(dim, 0), dy.movedim(dim, 0)
        if row_dims and len(dy) % (self.count + 1) == 0:
            yield x.unflatten(0, (self.count + 1, -1)), dy.unflatten(0, (self.count + 1, -1))

    def _note(self, argument: Tensor, samples: Samples) -> None:
        """The argument is a parameter, or was computed from some, as by a cast, a slice or a parametrisation."""
        sources = _sources(argument)
        if self.norms_only and argument.is_leaf and self.uses[sources[0]] == 1:
            self.squares.append(samples.squares() if samples.squares else _squares(samples.build()))
            return
        found: Any = [samples.build().reshape(self.count, *argument.shape)]
        if not argument.is_leaf:
            found = torch.autograd.grad(argument, sources, found, retain_graph=True, is_grads_batched=True)
        for source, each in zip(sources, found, strict=True):
            self.gradients[source] = self.gradients[source] + each if source in self.gradients else each


def _sources(argument: Tensor) -> list[Tensor]:
    nodes = (
        [torch.autograd.graph.get_gradient_edge(argument).node] if argument.is_leaf else new_nodes([argument], set())
    )
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _count_uses(collector: _Collector, outputs: list[Tensor], names: dict[Tensor, str]) -> None:
    """Also refuses a parameter that reaches the output by any way but as a covered layer's weight or bias."""
    seen: set[Node] = set()
    waiting = [y.grad_fn for y in outputs]
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if getattr(node, "variable", None) in names:
            raise ValueError(
                f"{names[node.variable]} is used by something other than a Linear, convolution, Embedding or norm. "
                "Freeze it, or use torch.func.vmap(torch.func.grad(...))."
            )
        parents = [parent for parent, _ in node.next_functions]
        if getattr(getattr(node, "site", None), "rule", None) is collector:
            is_table = family(type(node).__name__.removesuffix("Backward")) == "embedding"
            for parent in parents[:1] if is_table else parents[1:]:
                collector.uses.update(_leaves_behind(parent))
            parents = [] if is_table else parents[:1]
        waiting += parents


def _leaves_behind(node: Any) -> list[Tensor]:
    if node is None or hasattr(node, "variable"):
        return [] if node is None else [node.variable]
    return [leaf for parent, _ in node.next_functions for leaf in _leaves_behind(parent)]


def _refuse_batch_statistics(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, private.BATCH_NORM) and (layer.training or layer.running_mean is None):
            raise ValueError(
                f"{name or 'the model'} is a BatchNorm on the batch's own statistics, so each sample's loss depends "
                "on all the others, and no sample has a gradient of its own. Call model.eval(), or use GroupNorm or "
                "LayerNorm."
            )


def _loss_gradients(loss: LossFunction, output: Any, targets: Any, count: int) -> list[Tensor | None]:
    """Of the sum of the samples' losses. A loss that reduces is called for each sample, whatever its reduction."""
    leaves = private.map_tensors(lambda y: y.detach().requires_grad_(y.requires_grad), output)
    arguments = (
        private.map_tensors(lambda y: y[: len(y) // (count + 1) * count], leaves),
        *([] if targets is None else [targets]),
    )
    total = loss(*arguments)
    if total.dim() == 0 or len(total) % count:
        columns = [each.chunk(count) for each in private.tensor_leaves(arguments)]
        rows = (iter(row) for row in zip(*columns, strict=True))
        total = torch.stack([loss(*private.map_tensors(lambda _, row=row: next(row), arguments)).sum() for row in rows])
    wanted = [y for y in private.tensor_leaves(leaves) if y.requires_grad]
    return list(torch.autograd.grad(total.sum(), wanted, allow_unused=True))


@torch.enable_grad()
def _collect(model: nn.Module, loss: LossFunction, inputs: Any, targets: Any, norms_only: bool) -> _Collector:
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    sizes = {len(x) if x.dim() else 0 for x in private.tensor_leaves(inputs)}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(f"the inputs must all begin with one batch of samples, and these begin with {sorted(sizes)}")
    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters() if each.requires_grad}
    if not names:
        raise ValueError("no parameter of the model requires a gradient")
    _refuse_batch_statistics(model)
    collector = _Collector(sizes.pop(), norms_only)
    with bind(model, Use(collector, must_apply=False), []):
        output = model(*private.map_tensors(lambda x: torch.cat([x.detach(), x[:1].detach()]), inputs))
        outputs = [y for y in private.tensor_leaves(output) if y.requires_grad]
        if bad := [
            tuple(y.shape) for y in private.tensor_leaves(output) if not y.dim() or len(y) % (collector.count + 1)
        ]:
            raise ValueError(f"the model's outputs must begin with the batch, and one of shape {bad[0]} does not")
        _count_uses(collector, outputs, names)
        pairs = [
            pair
            for pair in zip(outputs, _loss_gradients(loss, output, targets, collector.count), strict=True)
            if pair[1] is not None
        ]
        torch.autograd.grad([y for y, _ in pairs], list(names), [dy for _, dy in pairs], allow_unused=True)
    return collector
