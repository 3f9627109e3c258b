"""Other backward passes. `use_rule(model, rule)` applies one, and subclassing `Rule` makes a new one."""

from torch_backprop.rules.alignment import angles
from torch_backprop.rules.attribution import Deconvnet, EpsilonLRP, GuidedBackpropagation
from torch_backprop.rules.base import Call, Rule
from torch_backprop.rules.boundaries import ClipGradient, GradientReversal, with_gradient
from torch_backprop.rules.feedback import DirectFeedbackAlignment, FeedbackAlignment, SignSymmetry
from torch_backprop.rules.handle import RuleHandle, remove_rules, use_rule
from torch_backprop.rules.interception import RuleError, suspended
from torch_backprop.rules.per_sample import per_sample_gradients, per_sample_norms
from torch_backprop.rules.perturbation import Estimator, NodePerturbation, WeightPerturbation
from torch_backprop.rules.surrogates import StraightThrough, Subgradient, Surrogate

__all__ = [
    "Call",
    "ClipGradient",
    "Deconvnet",
    "DirectFeedbackAlignment",
    "EpsilonLRP",
    "Estimator",
    "FeedbackAlignment",
    "GradientReversal",
    "GuidedBackpropagation",
    "NodePerturbation",
    "Rule",
    "RuleError",
    "RuleHandle",
    "SignSymmetry",
    "StraightThrough",
    "Subgradient",
    "Surrogate",
    "WeightPerturbation",
    "angles",
    "per_sample_gradients",
    "per_sample_norms",
    "remove_rules",
    "suspended",
    "use_rule",
    "with_gradient",
]
