"""Which of PyTorch's calls write to a tensor, or hand its memory to code that we cannot see."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from torch_backprop.core import paths, private
from torch_backprop.memory import ledger

ESCAPES = frozenset(
    (
        *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr),
        *(Tensor.share_memory_, Tensor.__reduce_ex__, vars(Tensor)["__cuda_array_interface__"].__get__),
    )
)
_PEEKS = (Tensor.untyped_storage, Tensor.storage)  # nearly always for a size, or to see whether memory is shared
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE = frozenset(("__setitem__", *[f"__i{name}__" for name in _OPERATORS]))
_SWAP = Tensor.data.__set__  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _targets(function: Callable[..., Any]) -> str:
    """Which arguments it always writes to: "first", "any" or "none". After "escape" or "peek", other code may."""
    if function in _PEEKS:
        return "peek"
    name = getattr(function, "__name__", "").partition(".")[0]
    collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")  # it may write later
    if collective or function in ESCAPES:
        return "escape"
    if private.mutates_arguments(function):
        return "any"
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return "first" if in_place or name in _IN_PLACE or function == _SWAP else "none"


def _storages(values: Any) -> Iterator[UntypedStorage]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _storages(value)
        elif isinstance(value, Tensor) and paths.plain(value):
            yield value.untyped_storage()


def announce(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell the ledger what this call is about to do. False if it changes nothing."""
    targets = _targets(function)
    if targets == "peek":
        for storage in _storages(args):
            ledger.before_peek(storage)
        return False
    if targets == "none" and not (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
        return False
    values = (*args, *kwargs.values())
    if targets in ("first", "none"):
        values = values[:1] if kwargs.get("out") is None else (kwargs["out"],)
    for storage in _storages(values):
        (ledger.before_escape if targets == "escape" else ledger.before_write)(storage)
    return True
