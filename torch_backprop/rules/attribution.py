"""Backward passes that explain a prediction. What reaches the input is a map, and no longer a gradient."""

import torch
from torch import Tensor, nn

from torch_backprop.rules.base import Call, Rule
from torch_backprop.rules.families import SMOOTH, WEIGHTED


class GuidedBackpropagation(Rule):
    """ReLU passes dy only where both x and dy are positive (Springenberg et al., 2015)."""

    layers, keeps_inputs = (nn.ReLU,), False

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return call.input_gradient(dy.relu())


class Deconvnet(Rule):
    """ReLU passes dy where dy is positive, whatever x was (Zeiler and Fergus, 2014)."""

    layers, keeps_inputs = (nn.ReLU,), False

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        return dy.relu()


class EpsilonLRP(Rule):
    """Layer-wise relevance propagation (Bach et al., 2015). The relevance of an input x is x * x.grad.

    A unit z shares its relevance z dy among its inputs as x w / (z + epsilon sign(z)), which is backpropagation with dy
    shrunk. An activation hands its relevance on unchanged, so its slope becomes y / x. For ReLU that is its own.
    """

    layers = (*WEIGHTED, *SMOOTH)

    def __init__(self, epsilon: float = 1e-6) -> None:
        if not epsilon > 0:
            raise ValueError(f"epsilon must be positive, not {epsilon}")
        self.epsilon = epsilon

    def backward(self, call: Call, dy: Tensor) -> Tensor:
        y = call.output()
        if len(call.args) > 1 and isinstance(call.args[1], Tensor):
            return call.input_gradient(dy * y / (y + torch.where(y < 0, -self.epsilon, y.new_full((), self.epsilon))))
        return torch.where(call.x == 0, 0.0, dy * y / call.x)
