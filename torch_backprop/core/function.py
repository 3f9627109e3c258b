"""The base class of every op, and the context that its two passes share."""

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from torch_backprop.core import extensions, private
from torch_backprop.core.interrupts import with_attribute
from torch_backprop.core.state import state


class Context:
    """What `forward` leaves for `backward`.

    Autograd normally supplies this object. An instance of this class stands in for it when a pass runs outside
    autograd: without gradients, under torch.func, or in a replay.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def hand_to(self, outer: "Context", tensors: Sequence[Any]) -> None:
        """Become `outer.inner`, for an op that wraps another. The outer context saves these in place of our tensors."""
        outer.save_for_backward(*tensors)
        outer.inner, self.saved_tensors = self, ()

    def holding(self, tensors: Sequence[Any], needs: tuple[bool, ...] | None = None) -> "Context":
        """A copy to run `backward` on."""
        ctx = Context(())
        vars(ctx).update(vars(self), saved_tensors=tuple(tensors), needs_input_grad=needs or self.needs_input_grad)
        return ctx

    if TYPE_CHECKING:  # ops note shapes and options on the context

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


class Kept(enum.Enum):
    """How one of PyTorch's ops keeps an input for backward, which decides what a later edit does to the gradient."""

    ITSELF = enum.auto()  # it sees a write, and a swapped `.data`
    VIEW = enum.auto()  # it sees a write
    COPY = enum.auto()  # it sees neither, so the program may edit the input freely
    LARGE_COPY = enum.auto()  # likewise, but we copy it only for an edit that is announced, and raise after any other
    UNREAD = enum.auto()  # it is not kept, and ours needs only its place in the graph


_PROMISES = ("replayable", "joins_inputs", "overwrites", "kept_by_stock", "stock_masks_by")


def _save_for_backward(ctx: Any, *values: Any) -> None:
    FunctionCtx.save_for_backward(ctx, *extensions.memory.pack_saved(ctx, values))


_unpack = private.CONTEXT.saved_tensors.__get__


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    defers = ctx.has_plans and state.deferring is ctx
    tensors = extensions.memory.deferred_saved(ctx, _unpack) if defers else _unpack(ctx)
    return tensors if ctx.packings is None else extensions.memory.unpack_saved(ctx, tensors)


def _run_backward(ctx: Any, *dys: Any) -> Any:
    return extensions.memory.run_backward(ctx, dys)


private.never_compile_alone(_run_backward.__code__)


def _observing(name: str) -> Callable[..., Any]:
    def register(ctx: Any, *args: Any) -> Any:
        ctx.is_observed = True
        return getattr(private.CONTEXT, name)(ctx, *args)

    return register


_CONTEXT_MEMBERS = {
    "save_for_backward": _save_for_backward,
    "saved_tensors": property(_saved_tensors),
    "apply": _run_backward,
    **{name: _observing(name) for name in private.HOOK_METHODS},
    "is_observed": False,  # by a hook
    "has_plans": False,  # it will replay some of what it saved
    "lends": (),  # the gradients that autograd will add others to
    "packings": None,
}


class Function(torch.autograd.Function):
    """An op with a hand-coded backward pass. Run it with `core.apply`.

    The class attributes opt in to shared machinery. `replayable`, `joins_inputs` and `overwrites` are promises about
    one `forward`, so a subclass that overrides it does not inherit them.
    """

    family: ClassVar[str | None] = None
    """The kind of layer that it is, by which a rule finds it."""

    replayable: ClassVar[bool] = False
    """Pure, and cheap to rerun: where its inputs are held anyway, later ops save a recipe in place of its output."""

    joins_inputs: ClassVar[bool] = False
    """Its inputs take no more memory than its output, so a recipe may hold them even if nothing else does."""

    overwrites: ClassVar[bool] = False
    """Backward needs no large input or output, so an in-place call may overwrite the first without keeping a copy."""

    repeats_its_noise: ClassVar[bool] = False
    """Only its first run draws random numbers, so it is pure although the generator moves."""

    saves_output: ClassVar[bool] = False
    """An exception to `overwrites`: backward needs the output, though not the input."""

    needs_float32: ClassVar[bool] = False
    """Both passes compute in float32 on half-precision inputs. What they save stays in half precision."""

    kept_by_stock: ClassVar[Callable[..., tuple[Kept, ...]] | None] = None
    """Given the arguments, how PyTorch's op keeps the first few, where that is not `Kept.ITSELF` for them all."""

    stock_masks_by: ClassVar[tuple[str | None, str | None] | None] = None
    """For an op that saves a mask: which of "input" and "output" PyTorch's keeps, out of place and in place."""

    wraps: ClassVar["type[Function] | None"] = None
    """The op whose `forward` this one's calls, and whose promises it keeps."""

    promised_forward: ClassVar[Any] = None

    def __init_subclass__(cls) -> None:
        if cls.forward is not cls.promised_forward and "wraps" not in vars(cls):
            for name in set(_PROMISES) - set(vars(cls)):
                setattr(cls, name, getattr(Function, name))
            cls.wraps = None
        cls.promised_forward = cls.forward
        # torch.compile can call a Function's static methods, but cannot read its attributes.
        needs_float32 = cls.needs_float32
        cls.widens = staticmethod(lambda: needs_float32)  # type: ignore[method-assign]

    @staticmethod
    def widens() -> bool:
        return False

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Autograd makes a context class for each Function. On first use, ours are handed over to `memory`."""
        if not hasattr(context := private.context_class(cls), "packings"):
            for name, member in _CONTEXT_MEMBERS.items():
                setattr(context, name, member)
        return super().apply(*args, **kwargs)


private.never_compile_alone(Function.apply.__code__)


def is_replayable(op: type[Function]) -> bool:
    """False also once `forward` has been replaced at run time."""
    return op.replayable and op.forward is op.promised_forward and (op.wraps is None or is_replayable(op.wraps))


class Destination(NamedTuple):
    """A tensor that one call of a `forward` may write its result over."""

    tensor: Tensor
    ctx: Context
    code: object


def forward_into(out: Tensor, forward: Callable[..., Any], ctx: Context, args: Sequence[Any]) -> Any:
    offered = Destination(out, ctx, getattr(forward, "__code__", None))
    return with_attribute(state, "destination", offered, forward, ctx, *args)


def run_forward(
    forward: Callable[..., Any], args: Sequence[Any], needs: tuple[bool, ...] = (), out: Tensor | None = None
) -> tuple[Any, Context]:
    """Run a `forward` outside autograd, by default for no gradient. Returns its result and its context."""
    ctx = Context(needs or (False,) * len(args))
    return forward(ctx, *args) if out is None else forward_into(out, forward, ctx, args), ctx


def destination(ctx: Context) -> Tensor | None:
    """The tensor that `forward` may write its result into, or None. A formula that ends `forward` finds it by itself.

    It may be the first input's own memory, so write to it last.
    """
    offered = None if is_dynamo_compiling() else state.destination
    return offered.tensor if offered is not None and offered.ctx is ctx else None
