"""What the core asks of `memory`, `kernels` and `conversion`. They import the core, so each plugs itself in here."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor


class MemoryPolicy(Protocol):
    """Decides what is kept for backward. `memory/policy.py` describes each call."""

    def apply(self, op: Any, args: tuple[Any, ...], inplace: bool) -> Any: ...
    def call_stock(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], replay: bool = True) -> Any: ...
    def before_write(self, tensor: Tensor) -> None: ...
    def run_backward(self, ctx: Any, dys: tuple[Any, ...]) -> Any: ...
    def deferred_saved(self, ctx: Any, read: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]: ...
    def pack_saved(self, ctx: Any, values: tuple[Any, ...]) -> tuple[Any, ...]: ...
    def unpack_saved(self, ctx: Any, tensors: tuple[Any, ...]) -> tuple[Any, ...]: ...


memory: MemoryPolicy

run_kernel: Callable[[Any, tuple[Any, ...], Tensor | None], Any]
"""Given a formula, its arguments and a tensor that it may overwrite: its result, or `NotImplemented`."""

run_stand_in: Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Given an op, our own way to apply it, and the arguments for that: the result of whichever way suits the device."""

run_chain: Callable[[Any, bool], Any]
"""Given the plan of a replay: its whole result from one kernel, as a `Deferred` if asked, or `NotImplemented`."""

is_chained: Callable[[Any, Tensor], bool]
"""Given an op and its result: can such a kernel take it in, on that device?"""

is_left_to_stock: Callable[[Callable[..., Any], Sequence[Any]], bool]
"""Given a twin, and the arguments of a converted model's call: is the call too small for its accelerator?"""
