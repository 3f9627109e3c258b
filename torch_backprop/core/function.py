"""The base class of every op, and the context that its two passes share."""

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


class Function(torch.autograd.Function):
    """An op with a hand-coded backward pass. Run it with `core.apply`.

    `forward` must be pure, because it may be rerun. The class attributes opt in to shared machinery.
    """

    replayable: ClassVar[bool] = False
    """Cheap to rerun: where its inputs are held anyway, later ops save a recipe in place of its output."""

    joins_inputs: ClassVar[bool] = False
    """Its inputs take no more room than its output, so a recipe may hold them even if nothing else does."""

    overwrites: ClassVar[bool] = False
    """Backward needs no large input or output, so an in-place call may overwrite the first without keeping a copy."""

    needs_float32: ClassVar[bool] = False
    """Both passes compute in float32 on half-precision inputs. What they save stays in half precision."""

    def __init_subclass__(cls) -> None:
        # torch.compile can call a Function's static methods, but cannot read its attributes.
        needs_float32 = cls.needs_float32
        cls.widens = staticmethod(lambda: needs_float32)  # type: ignore[method-assign]

    @staticmethod
    def widens() -> bool:
        return False


def destination(ctx: Context) -> Tensor | None:
    """The tensor that `forward` should write its result into, or None for a new one.

    It may be the first input's own memory, so write to it last.
    """
    return None if is_dynamo_compiling() else getattr(ctx, "destination", None)
