"""The rules that `--rule` names, each with settings under which it learns."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from torch_backprop import nn, rules


class Learning(NamedTuple):
    make: Callable[..., rules.Rule | rules.Estimator] | None = None
    is_seeded: bool = False
    activation: type[torch.nn.Module] | None = None  # in place of the model's own
    lr_factor: float = 1.0
    epoch_factor: float = 1.0

    def method(self, seed: int) -> rules.Rule | rules.Estimator | None:
        return self.make and (self.make(seed=seed) if self.is_seeded else self.make())


BACKPROPAGATION = "backpropagation"
RULES = {
    BACKPROPAGATION: Learning(),
    "feedback-alignment": Learning(rules.FeedbackAlignment, is_seeded=True),
    "direct-feedback-alignment": Learning(rules.DirectFeedbackAlignment, is_seeded=True),
    "sign-symmetry": Learning(rules.SignSymmetry),
    "straight-through": Learning(partial(rules.StraightThrough, limit=1), activation=nn.Sign),
    "surrogate": Learning(partial(rules.Surrogate, sharpness=4), activation=nn.Step),
    "clipping": Learning(partial(rules.ClipGradient, max_norm=0.05)),
    "node-perturbation": Learning(partial(rules.NodePerturbation, sigma=0.01), lr_factor=0.5),
    "weight-perturbation": Learning(partial(rules.WeightPerturbation, samples=2), lr_factor=0.5, epoch_factor=1.5),
}
