"""The thing being checked, as a repeatable function of a flat list of tensors."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_backprop.core import devices, private
from torch_backprop.inspection.isolation import seed_generators, tensors_in

Point = list[Tensor]
Gradients = list[Tensor | None]


def module_behind(function: Any) -> nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):
        return owner.__name__
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _parameter_names(function: Any) -> list[str]:
    owner, skipped = getattr(function, "__self__", None), 0
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        function, skipped = owner.forward, owner.setup_context is torch.autograd.Function.setup_context
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):  # it is written in C++
        return []
    return [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD][skipped:]


def _named_inputs(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    names = _parameter_names(function)
    positional = [(names[slot] if slot < len(names) else f"input {slot}", arg) for slot, arg in enumerate(args)]
    for name, value in (*positional, *kwargs.items()):
        found = private.tensor_leaves(value)
        yield from ((name if value is each else f"{name}[{place}]", each) for place, each in enumerate(found))


def _where_float64_is(tensor: Tensor) -> Tensor:
    return tensor if devices.has_float64(tensor.device) else tensor.cpu()


class Call(NamedTuple):
    leaves: Point
    given: Point  # what the function received
    outputs: Point


class Subject:
    """Its point is the inputs, then the module's parameters, then the module's other tensors.

    For a device without float64 the point is on the CPU. So are calls in float64, and the others run on the device.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._function, self._arguments = function, (tuple(args), kwargs)
        named = list(_named_inputs(function, args, kwargs))
        self.inputs = len(named)
        self._homes: list[tuple[dict[str, Any], str, int]] = []
        if (module := module_behind(function)) is not None:
            self._add_tensors_of(module, named)
        self.names, self._devices = [name for name, _ in named], [tensor.device for _, tensor in named]
        self.point = [_where_float64_is(tensor.detach()) for _, tensor in named]
        self.wanted = [slot for slot, (_, tensor) in enumerate(named) if tensor.requires_grad]
        self.outputs: list[int] | None = None  # those that are differentiable, once that is known

    def _add_tensors_of(self, module: nn.Module, named: list[tuple[str, Tensor]]) -> None:
        slots: dict[int, int] = {}
        for table_name in (*private.TENSOR_TABLES, "__dict__"):
            for prefix, part in module.named_modules():
                for key, tensor in (table := getattr(part, table_name)).items():
                    if isinstance(tensor, Tensor):
                        if slots.setdefault(id(tensor), len(named)) == len(named):  # tied weights count once
                            learned = isinstance(tensor, nn.Parameter)
                            named.append((f"{prefix}.{key}".lstrip("."), tensor if learned else tensor.detach()))
                        self._homes.append((table, key, slots[id(tensor)]))

    def call(self, point: Point, seed: int = 0) -> Call:
        return self.call_on([x.detach().requires_grad_(slot in self.wanted) for slot, x in enumerate(point)], seed)

    def call_on(self, leaves: Point, seed: int = 0) -> Call:
        """The function gets copies, which it may edit in place."""
        given, is_wide = [], any(leaf.dtype is torch.float64 for leaf in leaves)
        for leaf, device in zip(leaves, self._devices, strict=True):
            given.append(leaf.clone() if is_wide or devices.has_float64(device) else leaf.to(device, copy=True))
        for table, key, slot in self._homes:
            table[key] = given[slot]
        inputs = iter(given)
        args, kwargs = private.map_tensors(lambda _: next(inputs), self._arguments)
        seed_generators(seed, given)
        outputs = [y for y in tensors_in(self._function(*args, **kwargs)) if y.is_floating_point() or y.is_complex()]
        outputs = [_where_float64_is(torch.view_as_real(y) if y.is_complex() else y) for y in outputs]
        return Call(leaves, given, outputs if self.outputs is None else [outputs[place] for place in self.outputs])

    def values(self, point: Point) -> Point:
        return [y.detach().double() for y in self.call(point).outputs]

    def backward(self, call: Call, dy: Point, **options: bool) -> Gradients:
        """A gradient, or None, for each place in the point."""
        pairs = [(y, each.to(y.dtype)) for y, each in zip(call.outputs, dy, strict=True) if y.requires_grad]
        gradients: Gradients = [None] * len(call.leaves)
        if pairs:
            (outputs, cotangents), sources = zip(*pairs, strict=True), [call.leaves[slot] for slot in self.wanted]
            found = torch.autograd.grad(outputs, sources, cotangents, allow_unused=True, **options)
            for slot, gradient in zip(self.wanted, found, strict=True):
                gradients[slot] = None if gradient is None else gradient.to_dense().to(torch.float64, copy=True)
        return gradients

    def gradients(self, point: Point, dy: Point) -> Gradients:
        return self.backward(self.call(point), [each.clone() for each in dy])


def replaced(point: Point, slot: int, tensor: Tensor) -> Point:
    return [*point[:slot], tensor, *point[slot + 1 :]]


def size_of(tensor: Tensor | None) -> float:
    """The Euclidean norm, without overflow or underflow."""
    peak = 0.0 if tensor is None or not tensor.numel() else tensor.abs().max().item()
    return peak * (tensor / peak).norm().item() if tensor is not None and 0 < peak < torch.inf else peak


class Noise:
    """Random numbers that come from no global generator."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0x5EED1E55)  # the caller's data may come from seed 0

    def uniform(self, like: Tensor, low: float = 0, high: float = 1) -> Tensor:
        drawn = torch.empty(like.shape, dtype=torch.float32, device="cpu").uniform_(
            low, high, generator=self._generator
        )
        return drawn.to(like.device, torch.float64)

    def signed(self, like: Tensor) -> Tensor:
        """Between 1/2 and 3/2 in size, so that no element is left out."""
        drawn = self.uniform(like, -1, 1)
        return drawn + 0.5 * drawn.sign()
