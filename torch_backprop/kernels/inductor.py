"""The back end for GPUs: `torch.compile` turns a formula's many small ops into a few kernels."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.core import Positions, formula, pointwise, private
from torch_backprop.core.formulas import Reduction, as_written
from torch_backprop.core.layout import layout_like
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import implements, original
from torch_backprop.kernels.aten.pointwise import packed_masks
from torch_backprop.layers import attention, normalization
from torch_backprop.layers.activations import softmax
from torch_backprop.layers.pooling import maximum
from torch_backprop.layers.recurrent import through_time
from torch_backprop.layers.resampling import weighted_sum
from torch_backprop.losses import classification
from torch_backprop.memory import packing
from torch_backprop.memory.packing import unpack

# A compiled call costs about as much as a few launches.
on_a_gpu = functools.partial(implements, device="cuda", least=1 << 16, from_source=True)

_OPTION_LIMIT = 8  # a smaller integer is an option, such as a dim, and a larger one a size

_compiled: dict[Any, Callable[..., Any] | None] = {}
_numbers = itertools.count()


def run(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, or `NotImplemented`."""
    key = function, _kind(args)
    if key not in _compiled:
        _compiled[key] = _compile(function)
    if (compiled := _compiled[key]) is None:
        return NotImplemented
    with private.no_function_modes(), torch.no_grad():
        aliases = {id(each): each.detach() for each in args if isinstance(each, Tensor)}
        try:
            return compiled(*[aliases.get(id(arg), arg) for arg in args])
        except private.compiler_errors() as error:  # such as where Triton is missing
            _compiled[key], reason = None, str(error).strip().splitlines()[0]
            warnings.warn(f"a formula runs as written, because torch.compile failed: {reason}", stacklevel=2)
            return NotImplemented


def _kind(arg: Any) -> Any:
    """Calls of one kind differ only in their sizes and values, so a few compilations serve them all."""
    if isinstance(arg, Tensor):
        spread = [min(size, 2) * min(stride, 2) for size, stride in zip(arg.shape, arg.stride(), strict=True)]
        return arg.device, arg.dtype, arg.is_contiguous(), *spread
    if isinstance(arg, (tuple, list)):
        return tuple(map(_kind, arg))
    if isinstance(arg, float):
        return float, arg == 0
    return int if isinstance(arg, int) and abs(arg) >= _OPTION_LIMIT else arg


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return function(*args)

    # torch.compile keeps its graphs, and its limit on their number, for each code object.
    call.__code__ = call.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return torch.compile(call, fullgraph=True)


def _at_positions(function: Callable[..., Any], flat: Tensor, *args: Any) -> Any:
    return as_written(function, None, None, Positions(flat), *args)


@on_a_gpu(pointwise, overwrites=True)
def fused_pointwise(target: pointwise, reduction: Reduction | None, *args: Any, out: Tensor | None = None) -> Any:
    if type(args[0]) is not Positions:
        found = run(as_written, target.function, reduction, out, *map(unpack, args))
    elif reduction is None and out is None:  # positions count in the order of memory, which compiled code does not know
        like = args[0].like
        found = run(_at_positions, target.function, like.new_empty(1).expand(like.numel()), *args[1:])
        found = found if found is NotImplemented else found.as_strided(*layout_like(like))
    else:
        return NotImplemented
    if found is not NotImplemented and out is not None and as_tuple(found)[0].dtype is not torch.bool:
        found = (out, *found[1:]) if isinstance(found, tuple) else out
    return found if found is NotImplemented else packed_masks(found)


def _fused(target: formula[..., Any], *args: Any) -> Any:
    return run(target.function, *args)


# The other formulas are products, convolutions or single copies, or loops around those.
for _formula in (
    *(normalization.statistics, normalization.running_statistics, normalization.normalize_backward),
    *(softmax.softmax, softmax.softmax_backward, softmax.log_softmax, softmax.log_softmax_backward),
    *(classification.nll, classification.nll_backward, attention.masked_softmax),
    *(classification.label_cross_entropy, classification.label_cross_entropy_backward),
    *(maximum.max_pool, maximum.max_pool_backward, weighted_sum.resample, weighted_sum.resample_adjoint),
    *(through_time.step_forward, through_time.step_state, through_time.step_backward),
    *(packing.pack_bits, packing.unpack_bits),
):
    on_a_gpu(_formula)(functools.partial(_fused, original(_formula)))
