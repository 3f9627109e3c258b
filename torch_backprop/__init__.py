"""PyTorch's layers and losses, with hand-coded backward passes."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_backprop import moved, nn  # noqa: F401 (old pickles need the first)
from torch_backprop.conversion import convert, revert
from torch_backprop.kernels import aten, chains  # noqa: F401 (they plug themselves in)

if TYPE_CHECKING:
    from torch_backprop import rules
    from torch_backprop.inspection.checking import assert_gradients, check
    from torch_backprop.inspection.monitoring import Monitor
    from torch_backprop.inspection.summary import summary
    from torch_backprop.rules import per_sample_gradients, per_sample_norms, use_rule

__version__ = "0.1.0"
__all__ = [
    "Monitor",
    "assert_gradients",
    "check",
    "convert",
    "nn",
    "per_sample_gradients",
    "per_sample_norms",
    "revert",
    "rules",
    "summary",
    "use_rule",
]

# Loaded on first use, which keeps the import quick.
_HOMES = {
    "Monitor": "inspection.monitoring",
    "assert_gradients": "inspection.checking",
    "check": "inspection.checking",
    "per_sample_gradients": "rules",
    "per_sample_norms": "rules",
    "summary": "inspection.summary",
    "use_rule": "rules",
}


def __getattr__(name: str) -> Any:
    if name == "rules":
        return importlib.import_module(f"{__name__}.rules")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
