"""Where the pickles of release 0.1 find what has moved since. They name a module, and a class or function in it."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from torch.nn import Module

from torch_backprop import nn
from torch_backprop.conversion.interceptor import configure
from torch_backprop.core import Function
from torch_backprop.core.state import EVERYTHING

# These held twins, which are now in `nn`, and ops.
_HAD_TWINS = {
    "layers": "arithmetic attention average_pooling clipping convolution dropout embedding exponentials gates "
    "interpolation lengths linear max_pooling multihead norm_gradient normalization padding rectifiers recurrent "
    "resampling shape sigmoids softmax steps transformer transposed_convolution",
    "losses": "binary classification divergence likelihood linear_cross_entropy margin regression similarity",
}
_HAVE_OPS = tuple([f"{__package__}.{folder}." for folder in _HAD_TWINS])
_RENAMED = {
    "conversion.classes": "moved",
    **{f"training.{name}": f"training.optimization.{name}" for name in ("learning", "muon", "recipes")},
}


def rebuild(stock: type[Module], *args: Any) -> Module:
    """Makes each module of a converted model."""
    configure(module := stock.__new__(stock, *args), scope=EVERYTHING)
    return module


def _ops(base: type[Function] = Function) -> dict[str, Any]:
    children = [op for op in base.__subclasses__() if op.wraps is None and op.__module__.startswith(_HAVE_OPS)]
    return {name: op for child in children for name, op in _ops(child).items()} | {base.__name__: base}


def _find(old: str, name: str) -> Any:
    if not name.startswith("__"):
        if old in _RENAMED:
            return getattr(importlib.import_module(f"{__package__}.{_RENAMED[old]}"), name)
        found = (vars(nn) | vars(nn.functional) | _ops()).get(name)
        if callable(found) and getattr(found, "__module__", "").startswith(__package__):
            return found
    raise AttributeError(f"module '{__package__}.{old}' has no attribute {name!r}")


for _old in (*_RENAMED, *[f"{folder}.{name}" for folder, names in _HAD_TWINS.items() for name in names.split()]):
    _module = sys.modules.setdefault(f"{__package__}.{_old}", ModuleType(f"{__package__}.{_old}"))
    vars(_module).update(__getattr__=functools.partial(_find, _old))
