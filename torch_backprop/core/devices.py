"""What differs between devices: float64, generators, streams and graph capture."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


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


def current_streams() -> list[Any]:
    """One for each GPU, or none before CUDA is in use."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.cuda.current_stream(index) for index in range(count)]


def generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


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
