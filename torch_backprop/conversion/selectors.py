"""Choosing modules by type, name or identity, for `convert(exclude=...)` and `use_rule(where=...)`."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from torch_backprop.core.twins import MODULES

Selector = str | re.Pattern[str] | type[nn.Module] | nn.Module
Selectors = Selector | Sequence[Selector] | None


def listed(selectors: Selectors) -> list[Any]:
    return [] if selectors is None else list(selectors) if isinstance(selectors, (list, tuple, set)) else [selectors]


def is_library_class(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__.startswith(("torch.nn.", "torch_backprop."))


def selected(model: nn.Module, selector: Any) -> list[nn.Module]:
    return [module for name, module in model.named_modules(remove_duplicate=False) if _matches(selector, name, module)]


def _matches(selector: Any, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return fnmatch.fnmatchcase(name, selector)
    if isinstance(selector, re.Pattern):
        return bool(selector.fullmatch(name))
    if isinstance(selector, type) and issubclass(selector, nn.Module):  # one of our twins stands for PyTorch's too
        return isinstance(module, getattr(nn, selector.__name__, selector) if is_library_class(selector) else selector)
    if isinstance(selector, nn.Module):
        return selector is module
    raise TypeError(f"`where` and `exclude` take types, names, regular expressions and modules, not {selector!r:.80}")


def functionals_of(kind: type[nn.Module]) -> tuple[Callable[..., Any], ...]:
    """The twins that this kind of module stands for, by its nearest base that has any."""
    kind = getattr(kind, "cls_to_become", None) or kind
    return next((MODULES[base] for base in kind.__mro__ if base in MODULES), ())
