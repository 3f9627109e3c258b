"""What differs between devices: float64, generators, streams and graph capture."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torch_backprop.core import private

# Of an accelerator's memory. Both passes of an op move about ten times its input, and our Python takes about 0.3 ms, in
# which a GPU moves about a hundredth of its memory.
_SMALL_SHARE = 1 << 10


def type_of(tensor: Tensor) -> str:
    """`tensor.device.type`, in a tenth of the time."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


@functools.cache
def small_bytes(device: torch.device) -> int:
    """An op on fewer is over before our Python is. A device's bandwidth goes roughly with its memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _SMALL_SHARE
    return torch.mps.recommended_max_memory() // _SMALL_SHARE if device.type == "mps" else 0


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def in_float64(tensor: Tensor, copy: bool = False) -> Tensor:
    """On the CPU, if the tensor's own device has no such dtype."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).to(torch.float64, copy=copy)


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is captured, nothing may wait for the GPU or read its generator."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def current_streams() -> list[int]:
    """One for each GPU, or none before CUDA is in use."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [private.current_stream(index) for index in range(count)]


def generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def generator_position(tensor: Tensor) -> object:
    """Something that changes whenever the generator of this tensor's device is drawn from."""
    if tensor.is_cuda:
        return torch.cuda.default_generators[tensor.get_device()].get_offset()
    return (torch.default_generator.get_state() if tensor.is_cpu else generator_state(tensor.device)).numpy().tobytes()


def _set_generator_state(device: torch.device, value: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(value)
    else:
        torch.get_device_module(device).set_rng_state(value, device)


def seed(device: torch.device, value: int) -> None:
    """`torch.manual_seed` would also seed every other device."""
    if device.type != "meta":
        _set_generator_state(device, torch.Generator(device).manual_seed(value).get_state())


@contextlib.contextmanager
def forked_generators(devices: Iterable[torch.device]) -> Iterator[None]:
    """Afterwards the CPU's generator, and those of these devices, are as they were."""
    states = {device: generator_state(device) for device in {torch.device("cpu"), *devices} if device.type != "meta"}
    try:
        yield
    finally:
        for device, value in states.items():
            _set_generator_state(device, value)
