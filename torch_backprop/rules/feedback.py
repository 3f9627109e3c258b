"""Sending the error back through something other than the transposed weights, which a neuron could not read."""

import math

import torch
from torch import Tensor, nn

from torch_backprop.layers.linear import product
from torch_backprop.rules.base import Call, Layer, Rule
from torch_backprop.rules.families import WEIGHTED
from torch_backprop.rules.interception import RuleError


def root_mean_square(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(
        weight.detach(), dtype=torch.promote_types(weight.dtype, torch.float32)
    ) / math.sqrt(weight.numel())


def random_like(weight: Tensor, generator: torch.Generator) -> Tensor:
    """As large as the weight, so each layer scales the gradient as backpropagation would, with or without norms."""
    size = 0.0 if weight.is_meta else root_mean_square(weight).item()
    return torch.randn(weight.shape, generator=generator) * (size or weight[0].numel() ** -0.5)


class FeedbackAlignment(Rule):
    """dx = dy B, for a fixed random B in each layer's `feedback` (Lillicrap et al., 2016)."""

    layers, keeps_inputs = WEIGHTED, False

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def prepare(self, layer: Layer) -> None:
        weight = layer.module.weight
        if isinstance(weight, Tensor) and not nn.parameter.is_lazy(weight):
            layer.state("feedback", lambda generator: random_like(weight, generator), weight)

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return call.input_gradient(dy, call.state("feedback", lambda each: random_like(call.weight, each), call.weight))


class SignSymmetry(Rule):
    """dx = dy B, where B has the weight's signs and one size, which gives it the weight's norm (Liao et al., 2016)."""

    layers, keeps_inputs = WEIGHTED, False

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return call.input_gradient(dy, call.weight.sign() * root_mean_square(call.weight))


class DirectFeedbackAlignment(Rule):
    """dx = e B, where e is the gradient of the model's output: the error skips the layers between (Nøkland, 2016).

    Each layer's `feedback` is (outputs of the model, inputs of the layer), and is drawn in the first backward pass.
    """

    layers, keeps_inputs, needs_error = WEIGHTED, False, True

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        error, shape = call.error, call.x_shape
        if error is None:
            raise RuleError(
                f"direct feedback needs the model's output, and the gradient of {call.layer.name} did not come from it"
            )
        shared = 0  # the batch, and for sequences the time
        while shared < min(error.dim(), len(shape)) - 1 and error.shape[shared] == shape[shared]:
            shared += 1
        if shared == 0 and error.dim() > 1:
            raise RuleError(
                f"cannot pair the outputs {tuple(error.shape)} with the input {tuple(shape)} of {call.layer.name}"
            )
        sizes = math.prod(error.shape[shared:]), math.prod(shape[shared:])
        # With this scale every layer gets a gradient about as large as the error.
        feedback = call.state(
            "feedback", lambda generator: torch.randn(sizes, generator=generator) / sizes[1] ** 0.5, dy
        )
        if feedback.shape != sizes:
            raise RuleError(
                f"the feedback of {call.layer.name} is {tuple(feedback.shape)}, but this batch needs {sizes}"
            )
        return product(error.reshape(-1, sizes[0]).to(dy.dtype), feedback).view(shape)
