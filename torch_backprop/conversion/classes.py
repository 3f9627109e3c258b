"""Where the pickles of release 0.1 look for the function that rebuilds a converted module."""

from typing import Any

from torch.nn import Module

from torch_backprop.conversion.interceptor import configure
from torch_backprop.core import routing


def rebuild(stock: type[Module], *args: Any) -> Module:
    configure(module := stock.__new__(stock, *args), scope=routing.EVERYTHING)
    return module
