"""Changing a thread's state for the length of a call, so that Ctrl-C cannot leave it changed.

An interrupt can land between any two bytecodes, also in a `finally` block or an `__exit__`. So the change and its
undoing both go inside one `try`, and the `except` undoes whatever is left.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_backprop.core import private


def with_setting(
    change: Callable[[Any], object], before: Any, value: Any, function: Callable[..., Any], *args: Any
) -> Any:
    """`function(*args)`, between `change(value)` and `change(before)`."""
    try:
        change(value)
        result = function(*args)
        change(before)
    except BaseException:
        change(before)
        raise
    return result


def with_attribute(owner: object, name: str, value: Any, function: Callable[..., Any], *args: Any) -> Any:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        result = function(*args)
        setattr(owner, name, before)
    except BaseException:
        setattr(owner, name, before)
        raise
    return result


def without_gradients(function: Callable[..., Any], *args: Any) -> Any:
    return with_setting(torch.set_grad_enabled, torch.is_grad_enabled(), False, function, *args)


def with_gradients(function: Callable[..., Any], *args: Any) -> Any:
    return with_setting(torch.set_grad_enabled, torch.is_grad_enabled(), True, function, *args)


def without_autocast(device: str, function: Callable[..., Any], *args: Any) -> Any:
    change = functools.partial(torch.set_autocast_enabled, device)
    return with_setting(change, torch.is_autocast_enabled(device), False, function, *args)


def _finish_context_managers(error: BaseException) -> None:
    """Run now the cleanup of any `@contextmanager` that was caught on its way in or out.

    It would otherwise run whenever the traceback is freed. PyTorch's own would then put a mode back on the stack.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.contextmanager.__code__.co_filename and (
            generator := getattr(frame.f_locals.get("self"), "gen", None)
        ):
            generator.close()


def with_mode(mode: TorchFunctionMode, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    before = private.function_modes()
    try:
        private.push_function_mode(mode)
        result = function(*args, **kwargs)
        private.pop_function_mode()
    except BaseException as error:
        _finish_context_managers(error)
        while private.function_mode_count():
            private.pop_function_mode()
        for each in before:
            private.push_function_mode(each)
        raise
    return result


def without_mode(mode: object, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`mode` is the innermost."""
    try:
        private.pop_function_mode()
        result = function(*args, **kwargs)
        private.push_function_mode(mode)
    except BaseException:
        if private.innermost_function_mode() is not mode:
            private.push_function_mode(mode)
        raise
    return result


def with_saved_tensor_hooks(pack: Any, unpack: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`pack` must be an object that is used for this call alone."""
    try:
        private.push_saved_tensor_hooks(pack, unpack)
        result = function(*args, **kwargs)
        private.pop_saved_tensor_hooks()
    except BaseException:
        if private.innermost_pack_hook() is pack:
            private.pop_saved_tensor_hooks()
        raise
    return result
