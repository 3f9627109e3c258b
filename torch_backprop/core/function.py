"""The base class of every op, and the context that its two passes share."""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling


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

    if TYPE_CHECKING:  # ops note shapes and options on the context

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


class Kept(enum.Enum):
    """How one of PyTorch's ops keeps an input for backward, which decides what a later edit does to the gradient."""

    ITSELF = enum.auto()  # it sees a write, and a swapped `.data`
    VIEW = enum.auto()  # it sees a write
    COPY = enum.auto()  # it sees neither, so the program may edit the input freely
    LARGE_COPY = enum.auto()  # likewise, but we copy it only for an edit that is announced, and raise after any other


_PROMISES = ("replayable", "joins_inputs", "overwrites", "kept_by_stock", "stock_masks_by")


class Function(torch.autograd.Function):
    """An op with a hand-coded backward pass. Run it with `core.apply`.

    The class attributes opt in to shared machinery. The first three are promises about one `forward`, so a subclass
    that overrides it does not inherit them.
    """

    replayable: ClassVar[bool] = False
    """Pure, and cheap to rerun: where its inputs are held anyway, later ops save a recipe in place of its output."""

    joins_inputs: ClassVar[bool] = False
    """Its inputs take no more room than its output, so a recipe may hold them even if nothing else does."""

    overwrites: ClassVar[bool] = False
    """Backward needs no large input or output, so an in-place call may overwrite the first without keeping a copy."""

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


def is_replayable(op: type[Function]) -> bool:
    """False also once `forward` has been replaced at run time."""
    return op.replayable and op.forward is op.promised_forward and (op.wraps is None or is_replayable(op.wraps))


def destination(ctx: Context) -> Tensor | None:
    """The tensor that `forward` should write its result into, or None for a new one.

    It may be the first input's own memory, so write to it last.
    """
    return None if is_dynamo_compiling() else getattr(ctx, "destination", None)
