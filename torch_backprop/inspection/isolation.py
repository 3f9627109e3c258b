"""Running a model without changing it, its inputs or the random generators."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from torch_backprop.core import devices, private
from torch_backprop.core.state import state

T = TypeVar("T")


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors in any nesting of tuples, lists and dicts."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (tuple, list, dict)):
        for value in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(value)


def seed_generators(seed: int, tensors: Iterable[Tensor]) -> None:
    """Within `isolated`, which restores them."""
    random.seed(seed)
    numpy.random.seed(seed)
    for device in {torch.device("cpu"), *[tensor.device for tensor in tensors]}:
        devices.seed(device, seed)


@contextlib.contextmanager
def isolated(model: nn.Module, inputs: T) -> Iterator[T]:
    """Within the block the model has copies of its parameters and buffers. Yields copies of the inputs."""
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("the model has lazy layers without shapes yet: run it once first")
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:  # tied weights stay tied
            clone, wants_gradient = tensor.detach().clone(), tensor.requires_grad
            clone = (
                nn.Parameter(clone, wants_gradient)
                if isinstance(tensor, nn.Parameter)
                else clone.requires_grad_(wants_gradient)
            )
            with torch.enable_grad():
                copies[id(tensor)] = clone if tensor.is_leaf else clone.clone()
        return copies[id(tensor)]

    before = [(module, dict(vars(module))) for module in model.modules()]
    used = [tensor.device for tensor in (*model.parameters(), *tensors_in(inputs))]
    states = random.getstate(), numpy.random.get_state()
    try:
        for module, attributes in before:
            for name in private.TENSOR_TABLES:
                vars(module)[name] = {
                    key: None if each is None else copy(each) for key, each in attributes[name].items()
                }
        with devices.forked_generators(used), state.changed("isolated", True):
            yield private.map_tensors(copy, inputs)
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)
