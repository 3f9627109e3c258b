"""Each sample's gradient: a rule notes every layer's x and dy, and leaves out the sum.

A spare copy of a sample joins the batch, to show where the batch lies in each layer. A first backward pass gives a
gradient to the spare alone, and the second to the others alone. Unless each stays on its own side, the layer mixes
samples or its batch is not where we think, and a result would be silently wrong.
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
from torch_backprop.rules.families import WEIGHTED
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


def _is_zero(dy: Tensor) -> bool:
    return not dy.nan_to_num().any()


class _Collector(Rule):
    layers = (*WEIGHTED, nn.Embedding, *_NORMS)

    def __init__(self, count: int, norms_only: bool) -> None:
        self.count, self.norms_only = count, norms_only
        self.gradients: dict[Tensor, Tensor] = {}
        self.squares: list[Tensor] = []
        self.uses: Counter[Tensor] = Counter()
        self.probing = True
        self.candidates: dict[int, list[int]] = {}  # for each call, the arrangements that the first pass allows

    def backward(self, call: Call, dy: Tensor) -> Tensor | None:
        if call.op.family != "embedding":
            return call.input_gradient(dy)
        if self.probing:
            self._probe(call, dy)
        else:
            ids, dy = self._batch_first(call, dy, call.args[1])
            self._note(call.args[0], sample_formulas.embedding(ids, dy, call.args[2]))
        return None

    def parameter_gradients(self, call: Call, dy: Tensor) -> tuple[Tensor | None, ...]:
        if self.probing:
            self._probe(call, dy)
            return ()
        for slot, samples in enumerate(self._formulas(call, dy), start=1):
            if call.ctx.needs_input_grad[slot]:
                self._note(call.args[slot], samples)
        return ()

    def _formulas(self, call: Call, dy: Tensor) -> list[Samples]:
        kind, x = call.op.family, call.x
        if kind == "linear":
            return sample_formulas.linear(*self._batch_first(call, dy, x))
        if kind in ("conv", "convtranspose"):
            x, dy = self._batch_first(call, dy, x)
            sides = (x, dy) if kind == "conv" else (dy, x)
            return [
                sample_formulas.convolution(*sides, call.weight.shape, call.ctx.geometry),
                sample_formulas.channel_sums(dy),
            ]
        mean, rstd, scheme = call.args[3:6]
        z, over_rows = (x if mean is None else x - mean) * rstd, kind in ("layernorm", "rmsnorm")
        z, dy = self._batch_first(call, dy, z)
        return sample_formulas.norm(z, dy, tuple(range(dy.dim() - len(scheme.dims))) if over_rows else scheme.shared)

    def _probe(self, call: Call, dy: Tensor) -> None:
        ways = enumerate(self._arrangements(call, dy))
        self.candidates[call.identity] = [way for way, arrange in ways if _is_zero(arrange(dy)[:-1])]

    def _batch_first(self, call: Call, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """x and dy without the spare sample."""
        for way, arrange in enumerate(self._arrangements(call, dy)):
            if way in self.candidates.get(call.identity, ()) and _is_zero(arrange(dy)[-1]):
                return arrange(x)[:-1].detach(), arrange(dy)[:-1]
        raise ValueError(
            f"{call.layer.name or 'the model'} does not keep the {self.count} samples apart (its output is "
            f"{tuple(dy.shape)} with one more). Give it an input for each sample, as by `expand`, and let nothing "
            "after it mix samples."
        )

    def _arrangements(self, call: Call, dy: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Ways to bring the batch to the front. It may be any dimension that counts rows, or folded into the first."""
        kind, size = call.op.family, self.count + 1
        over_rows = kind in ("layernorm", "rmsnorm")
        row_dims = dy.dim() - 1 if kind in ("linear", "embedding") else len(call.args[5].shared) if over_rows else 0
        for dim in range(max(row_dims, 1) if dy.dim() > 1 else 0):
            if dy.shape[dim] == size:
                yield functools.partial(torch.movedim, source=dim, destination=0)
        if row_dims and len(dy) % size == 0 and len(dy) > size:
            yield lambda each: each.unflatten(0, (size, -1))
            yield lambda each: each.unflatten(0, (-1, size)).transpose(0, 1)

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
            is_table = getattr(private.function_of(node), "family", None) == "embedding"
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


def _on_the_spare(dy: Tensor, count: int) -> Tensor:
    """A gradient for each of the spare's outputs and no other. Unequal ones, which a softmax or a norm would cancel."""
    rows = len(dy) // (count + 1)
    noise = torch.rand((rows, *dy.shape[1:]), generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
    return torch.cat([torch.zeros_like(dy[rows:]), noise.to(dy)])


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
        ys, dys = zip(*pairs, strict=True)
        probes = [_on_the_spare(dy, collector.count) for dy in dys]
        torch.autograd.grad(ys, list(names), probes, retain_graph=True, allow_unused=True)
        collector.probing = False
        torch.autograd.grad(ys, list(names), dys, allow_unused=True)
    return collector
