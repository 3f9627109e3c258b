"""Deciding whether a hand-written kernel takes a call: once for each combination of shapes, strides and options."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core.paths import kernel_address
from torch_backprop.kernels import failures, memory, recording
from torch_backprop.kernels.recording import Recording

_REMEMBERED = 1024
_DECLINED, _IN_FULL = "declined", "in full"


class Dispatcher:
    def __init__(self, path: str, least: int, half: bool) -> None:
        self._path, self._least = path, least
        self._floats = (torch.float32, torch.bfloat16) if half else (torch.float32,)
        self._decisions: dict[Any, Recording | str] = {}
        self._writes: tuple[int, ...] = ()

    def __call__(self, args: tuple[Any, ...], policy: str) -> Any:
        signature: list[Any] = [policy, torch.get_num_threads()]
        tensors = []
        try:
            for arg in args:
                if isinstance(arg, Tensor):
                    signature += arg.shape, arg.stride(), arg.dtype
                    tensors.append(arg)
                else:
                    signature.append(arg)
            decision = self._decisions.get(key := tuple(signature))
        except (RuntimeError, TypeError):  # a tensor without strides, or with symbols for sizes
            return NotImplemented
        if decision is _DECLINED:
            return NotImplemented
        for slot in self._writes:
            _claim(args[slot])
        addresses = list(map(kernel_address, tensors))
        if 0 in addresses:
            return NotImplemented
        if type(decision) is Recording:
            return decision.run(addresses)
        try:
            if decision is None:
                return self._decide(key, args, 1 if policy == "always" else self._least)
            return self._kernel()(*args)
        except Exception as error:
            self._decisions[key] = _DECLINED
            failures.report(error, self._path.partition(".")[2])
            return NotImplemented

    def _kernel(self) -> Callable[..., Any]:
        module, name = self._path.split(".")
        return getattr(failures.loaded(module), name, _decline)

    def _decide(self, key: Any, args: tuple[Any, ...], least: int) -> Any:
        if len(self._decisions) >= _REMEMBERED:
            self._decisions.clear()
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        sizes = [tensor.numel() for tensor in tensors]
        dtypes_fit = all(each.dtype in self._floats or not each.is_floating_point() for each in tensors)
        if not (dtypes_fit and min(sizes) and max(sizes) >= least):
            self._decisions[key] = _DECLINED
            return NotImplemented
        kernel = self._kernel()
        if kernel not in recording.REPEATABLE:
            self._decisions[key] = _IN_FULL
            return kernel(*args)

        self._writes = recording.REPEATABLE[kernel]
        for slot in self._writes:
            _claim(args[slot])
        result = (tape := recording.Tape()).record(kernel, *args)
        if not tape.declined and len(set(map(id, tensors))) == len(tensors):  # else the next call may be different
            found = (
                _DECLINED
                if result is NotImplemented
                else recording.recording_of(tape, tensors, result, memory.allocator)
            )
            self._decisions[key] = found or _IN_FULL
        return result


def _decline(*_: Any) -> Any:
    return NotImplemented


def _claim(tensor: Tensor | None) -> None:
    """Tell PyTorch that a kernel will write to this tensor."""
    if tensor is not None and kernel_address(tensor):
        torch.autograd.graph.increment_version(tensor)
