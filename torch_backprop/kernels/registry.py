"""Which hand-written kernel stands in for which formula."""

import ast
import functools
import hashlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch_backprop.core import paths
from torch_backprop.kernels import failures, fusion, primitives
from torch_backprop.kernels.dispatch import Dispatcher

P = ParamSpec("P")
R = TypeVar("R")

# How many elements make a kernel worthwhile depends on how slow its formula is.
_ANY, _FEW, _SOME, _MANY = 1 << 7, 1 << 10, 1 << 13, 1 << 15

_MATHEMATICS = ("torch_backprop.layers.", "torch_backprop.losses.")

# formula: (kernel, the fewest elements that it runs on, fingerprint of the formula that it was tested against)
KERNELS = {
    "product": ("products.product", _MANY, "e03d6d46"),
    "convolve": ("convolution.convolve", _FEW, "61b959cf"),
    "convolve_transposed": ("convolution.convolve_transposed", _FEW, "bd49c0d7"),
    "weight_gradient": ("convolution.weight_gradient", _FEW, "d28e08c5"),
    "window_maxima": ("pooling.window_maxima", _FEW, "e747f13e"),
    "route_to_maxima": ("pooling.route_to_maxima", _FEW, "2caa5c69"),
    "attend": ("attention.attend", _SOME, "d280541f"),
    "attend_backward": ("attention.attend_backward", _SOME, "a3df3e78"),
    "run_forward": ("recurrent.run_forward", _SOME, "0f46f6b9"),
    "recall": ("recurrent.recall", _SOME, "0b425996"),
    "run_backward": ("recurrent.run_backward", _SOME, "51ed68c5"),
    "resample": ("resampling.resample", _FEW, "6b4dd9fa"),
    "resample_adjoint": ("resampling.resample_adjoint", _FEW, "b6c1c1e5"),
    "rearranged": ("permutation.rearranged", _MANY, "348002b1"),
    "bag_totals": ("bags.bag_totals", _SOME, "c72803e4"),
    "bag_totals_backward": ("bags.bag_totals_backward", _SOME, "8c7e66ee"),
    "squeezed": ("bit_loops.squeezed", _FEW, "24fe8595"),
    "stretched": ("bit_loops.stretched", _FEW, "3c9df2ac"),
    "statistics": ("norms.statistics", _ANY, "c9011e0c"),
    "running_statistics": ("norms.running_statistics", 16, "e2339231"),
    "normalize_backward": ("norms.normalize_backward", _ANY, "6b5f5387"),
    "probabilities": ("softmax.probabilities", _ANY, "c325f011"),
    "log_probabilities": ("softmax.log_probabilities", _ANY, "77207a49"),
    "softmax_backward": ("softmax.softmax_backward", _ANY, "b4f5f293"),
    "log_softmax_backward": ("softmax.log_softmax_backward", _ANY, "30200fe1"),
    "label_loss": ("classification.label_loss", _ANY, "35b9925b"),
    "label_loss_backward": ("classification.label_loss_backward", _ANY, "ff75a9b6"),
    "picked_loss": ("classification.picked_loss", _ANY, "ab549422"),
    "picked_loss_backward": ("classification.picked_loss_backward", 16, "d89875d8"),
}

# The others take float32 alone.
READS_BFLOAT16 = (
    *("convolve", "convolve_transposed", "weight_gradient", "window_maxima", "route_to_maxima", "statistics"),
    *("normalize_backward", "probabilities", "log_probabilities", "softmax_backward", "log_softmax_backward"),
    *("rearranged", "resample", "resample_adjoint"),
)

# On a GPU these are cuBLAS, cuDNN or one copy, or loops around them. The others are fused there.
NOT_FUSED = (
    *("product", "convolve", "convolve_transposed", "weight_gradient"),
    *("attend", "attend_backward", "run_forward", "recall", "run_backward", "rearranged"),
)

# PyTorch's own ops, which come next, on any device.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    name: getattr(primitives, name) for name in ("weight_gradient", "resample", "resample_adjoint", "window_maxima")
}


@functools.cache
def fingerprint(formula: Callable[..., Any]) -> str:
    """A digest of the formula and the helpers that it calls, apart from comments, docstrings and formatting."""
    definition = ast.parse(inspect.getsource(formula)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    body = definition.body[1:] if ast.get_docstring(definition) else definition.body
    words = []
    for node in (node for statement in body for node in ast.walk(statement)):
        values = [value for _, value in ast.iter_fields(node) if isinstance(value, (str, int, float))]
        words.append(f"{type(node).__name__} {values}")
        if isinstance(node, ast.Call) and isinstance(node.func, (ast.Name, ast.Attribute)):
            called = node.func.value if isinstance(node.func, ast.Attribute) else node.func  # `times` in `times.sum`
            helper = inspect.unwrap(formula.__globals__.get(getattr(called, "id", ""), len))
            if (
                inspect.isfunction(helper)
                and helper.__module__.startswith(_MATHEMATICS)
                and helper.__name__ not in KERNELS
            ):
                words.append(fingerprint(helper))
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]


def accelerated(formula: Callable[P, R]) -> Callable[P, R]:
    """Let a kernel stand in for this formula on large inputs. A kernel declines by returning `NotImplemented`."""
    entry = KERNELS.get(formula.__name__)
    try:
        edited = entry is None or fingerprint(formula) != entry[2]
    except OSError as error:  # installed without its source
        failures.report(error, formula.__name__)
        return formula
    if entry is None or edited:  # an edit must take effect on large inputs too
        warnings.warn(f"{formula.__name__} was edited, so it runs as written, without its kernel", stacklevel=2)
        return formula
    run_kernel = Dispatcher(*entry[:2], half=formula.__name__ in READS_BFLOAT16)
    primitive, fuses = PRIMITIVES.get(formula.__name__), formula.__name__ not in NOT_FUSED

    @functools.wraps(formula)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        policy = paths.eager_policy()
        result = NotImplemented if policy in ("never", "fused") or kwargs else run_kernel(args, policy)
        if result is NotImplemented and fuses and policy != "never" and not kwargs:
            result = fusion.run(formula, args, policy)
        if result is NotImplemented and primitive is not None and paths.kernel_policy() != "never":
            result = primitive(*args, **kwargs)
        return formula(*args, **kwargs) if result is NotImplemented else result

    return choose
