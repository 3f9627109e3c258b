"""Formulas: plain PyTorch functions that say what an op computes. A back end in `kernels/` may stand in for one."""

import dis
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, ClassVar, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_backprop.core import extensions, paths
from torch_backprop.core.layout import layout_like
from torch_backprop.core.state import state
from torch_backprop.core.variants import HALF, as_tuple, widen

P = ParamSpec("P")
R = TypeVar("R")


class formula(Generic[P, R]):
    """Marks a function for which a kernel may run, as long as neither it nor anything that it calls has been edited."""

    declared: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.own_implementations: list[Any] = []
        self.choices: dict[Any, Any] = {}  # among those, by the signature of a call, and with a guard by its outline
        self.last: Any = None  # the choice that took the last call
        self.traced: tuple[Any, Any] = (None, None)  # a function, and what torch.compile traces in its place
        self.declared.add(self)

    @property
    def implementations(self) -> list[Any]:
        return self.own_implementations

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            result = self.traced[1](*args, **kwargs) if self.traced[0] is self.function else NotImplemented
        else:
            out = state.destination and _offered(args)
            result = NotImplemented if kwargs else extensions.run_kernel(self, args, out)
        return self.function(*args, **kwargs) if result is NotImplemented else result


class Positions(NamedTuple):
    """An argument of a pointwise formula that numbers the elements of `like`, in the order of its memory."""

    like: Tensor

    def stored(self) -> Tensor:
        counted = torch.arange(self.like.numel(), device=self.like.device)
        return counted.as_strided(*layout_like(self.like)) if paths.eager() else counted.view(self.like.shape)


class Reduction(NamedTuple):
    dims: tuple[int, ...]
    keepdim: bool
    divisor: int = 1

    def of(self, x: Tensor) -> Tensor:
        """On the CPU, PyTorch's norms add up in float64. Its `sum` does not, and loses digits over several dims."""
        if self.dims and x.is_cpu and x.dtype is torch.float32 and paths.eager():
            x = x.sum(self.dims, keepdim=self.keepdim, dtype=torch.float64).float()
        elif self.dims:
            x = x.sum(self.dims, keepdim=self.keepdim)
        return x if self.divisor == 1 else x / self.divisor


class pointwise(formula[..., Any]):
    """Marks a formula that treats each element alone. Its kernel is compiled from its source, edits included.

    Its other arguments broadcast to the first. It may return several results: masks, or numbers, which are computed in
    float32 at least and come back in the first argument's dtype.
    """

    for_all: ClassVar[list[Any]] = []  # implementations, which take (formula, reduction, *args)

    @property
    def implementations(self) -> list[Any]:
        return self.own_implementations + self.for_all

    def __call__(self, *args: Any, out: Tensor | None = None) -> Any:
        """`out`, if given, receives the first result."""
        if out is None and not is_dynamo_compiling() and state.destination:
            out = _offered(args)
        return self.run(None, args, out)

    def sum(self, *args: Any, dims: Sequence[int], keepdim: bool = True, divisor: int = 1) -> Any:
        """Each result summed over `dims`, and divided. Sums of half precision stay in float32."""
        return self.run(Reduction(tuple(dims), keepdim, divisor), args, None)

    def run(self, reduction: Reduction | None, args: tuple[Any, ...], out: Tensor | None) -> Any:
        result = NotImplemented if is_dynamo_compiling() else extensions.run_kernel(self, (self, reduction, *args), out)
        return as_written(self.function, reduction, out, *args) if result is NotImplemented else result


def leading_tensor(args: tuple[Any, ...]) -> Tensor:
    return args[0].like if type(args[0]) is Positions else args[0]


def evaluate(function: Callable[..., Any], *args: Any) -> Any:
    return function(*[widen(arg) for arg in args] if args[0].dtype in HALF else args)


def as_written(function: Callable[..., Any], reduction: Reduction | None, out: Tensor | None, *args: Any) -> Any:
    """A pointwise formula on PyTorch's own ops."""
    dtype = leading_tensor(args).dtype
    results = evaluate(function, *[arg.stored() if isinstance(arg, Positions) else arg for arg in args])
    finished: list[Tensor] = []
    for result in as_tuple(results):
        if reduction is not None:
            result = reduction.of(result)
        elif result.dtype is not torch.bool and out is not None and not finished:
            result = out.copy_(result)
        elif result.dtype not in (torch.bool, dtype):
            result = result.to(dtype)
        finished.append(result)
    return tuple(finished) if isinstance(results, tuple) else finished[0]


def _offered(args: tuple[Any, ...]) -> Tensor | None:
    """The tensor that `forward` may overwrite, if it is the formula's caller and nothing could see the difference."""
    out, _, code = state.destination
    caller = sys._getframe(2)
    if caller.f_code is not code or not _only_saves_and_returns(code, caller.f_lasti):
        return None
    return None if any(paths.share_memory(out, arg) and not arg.is_set_to(out) for arg in args) else out


@functools.cache
def _only_saves_and_returns(code: CodeType, call: int) -> bool:
    """Does the code after this call do nothing but save some of its variables, and return the call's first result?"""
    variables, saving = list[str](), False
    for step in (step for step in dis.get_instructions(code) if step.offset > call):
        if step.opname == "RETURN_VALUE":
            return variables[:1] == variables[-1:]
        if "_FAST" in step.opname:
            variables += as_tuple(step.argval)
        elif step.argval == "save_for_backward":
            saving = True
        elif step.opname not in ("UNPACK_SEQUENCE", "POP_TOP") and not (saving and "CALL" in step.opname):
            break
    return False
