"""Entering and leaving a TorchFunctionMode for the length of a call. See `interrupts.py` for why not by `with`."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from torch_backprop.core import private
from torch_backprop.core.interrupts import finish_context_managers


def under(mode: TorchFunctionMode, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    before = private.function_modes()
    try:
        private.push_function_mode(mode)
        result = function(*args, **kwargs)
        private.pop_function_mode()
    except BaseException as error:
        finish_context_managers(error)
        while private.function_mode_count():
            private.pop_function_mode()
        for each in before:
            private.push_function_mode(each)
        raise
    return result


def without_innermost(mode: object, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        private.pop_function_mode()
        result = function(*args, **kwargs)
        private.push_function_mode(mode)
    except BaseException:
        if private.innermost_function_mode() is not mode:
            private.push_function_mode(mode)
        raise
    return result
