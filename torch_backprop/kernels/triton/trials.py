"""A kernel's first use. It is checked against its formula in each process, and timed beside PyTorch's op once.

Both wait for the GPU, so neither happens while a CUDA graph is captured. PyTorch's op runs until they have.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import triton
from torch import Tensor

from torch_backprop.core import Function, paths, private
from torch_backprop.core.layout import memory_format
from torch_backprop.core.state import state
from torch_backprop.kernels import ACCELERATOR, calibration, failures
from torch_backprop.kernels.stand_ins import fused_op, stands_in
from torch_backprop.kernels.triton.launch import DTYPES

_SLACK = 1.05
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # by norm

Pairs = Iterable[tuple[Any, Any]]  # the kernel's results, and the formula's

_errors: dict[Hashable, Exception | None] = {}
_won: dict[Hashable, bool] = {}


class WrongResult(Exception):
    pass


def noise(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, device=like.device).to(like.dtype)


def without_triton(function: Callable[..., Any], *args: Any) -> Any:
    with state.changed("stock_rounding", True):
        return function(*args)


def agree(got: Tensor, want: Tensor, tolerance: float) -> bool:
    if got.shape != want.shape or not got.is_floating_point():
        return torch.equal(got, want)
    got, want = got.float(), want.to(got.dtype).float()
    finite = want.isfinite()
    same_elsewhere = torch.equal(got[~finite].nan_to_num(0, 1, -1), want[~finite].nan_to_num(0, 1, -1))
    return same_elsewhere and bool((got - want)[finite].norm() <= tolerance * want[finite].norm())


def check(key: Hashable, like: Tensor, compare: Callable[[], Pairs]) -> None:
    """Raises if the kernel cannot compile or is wrong. `compare` runs each variant that a shape could select."""
    key = key, like.device, like.dtype
    if key not in _errors:
        with calibration.apart(like.device):
            try:
                for got, want in compare():
                    pairs = list(zip(private.tensor_leaves(got), private.tensor_leaves(want), strict=True))
                    dtypes = [like.dtype, *[each.dtype for each, _ in pairs]]
                    tolerance = max(_TOLERANCE.get(dtype, 0) for dtype in dtypes)
                    if not all(agree(*pair, tolerance) for pair in pairs):
                        raise WrongResult("its result is not its formula's")
                _errors[key] = None
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                _errors[key] = error.with_traceback(None)
    if (found := _errors[key]) is not None:
        raise found.with_traceback(None)


def _kind(x: Tensor) -> tuple[Any, ...]:
    """Sizes count only roughly, to a factor of 4."""
    sizes = (x.numel(), *x.shape[1:2], *x.shape[-1:])
    return x.dtype, memory_format(x), *[size.bit_length() // 2 for size in sizes]


def _is_faster(name: str, x: Tensor, prepare: Callable[[], calibration.Contenders]) -> bool:
    if paths.forced():
        return True
    hardware = f"{torch.cuda.get_device_name(x.device) if x.is_cuda else 'interpreter'} {triton.__version__}"
    return calibration.ours_wins(hardware, f"{name} {_kind(x)}", x.device, _SLACK, prepare)


def race(target: Any, ours: Callable[..., Any], x: Tensor, args: tuple[Any, ...]) -> None:
    """Raises `Unsuitable` if PyTorch has one op for this formula, and that is faster."""
    for rival in (each.kernel for each in target.implementations if each.device == ACCELERATOR):

        def prepare(rival: Any = rival) -> calibration.Contenders:
            return lambda: ours(*args), lambda: rival(*args)

        if not _is_faster(target.__name__, x, prepare):
            raise failures.Unsuitable


def challenges(op: type[Function], suits: Callable[..., Any] = lambda *_: True) -> Callable[[Any], Any]:
    """Declare a way to apply the op on CUDA. It runs where both its passes together outrun PyTorch's.

    `suits` takes the arguments. It gives something false, or whatever else about them the timing depends on.
    """

    def declare(ours: Callable[..., Any]) -> Callable[..., Any]:
        @stands_in(op, "cuda")
        def run(own: Any, x: Tensor, *args: Any, **options: Any) -> Any:
            if state.stock_rounding or x.dtype not in DTYPES or not (variant := suits(x, *args)):
                return NotImplemented
            key = op, variant, x.device, paths.forced(), *_kind(x)
            if key not in _won:
                try:
                    _won[key] = _wins(op, f"{op.__name__} {variant}", ours, own, (x, *args))
                except failures.Postponed:
                    return NotImplemented
            return ours(own, x, *args, **options) if _won[key] else NotImplemented

        return ours

    return declare


def _wins(op: type[Function], name: str, ours: Any, own: Any, args: tuple[Any, ...]) -> bool:
    def theirs(*args: Any) -> Any:
        result = fused_op(op)(own, *args)
        return own(*args) if result is NotImplemented else result

    def prepare() -> Any:
        return [calibration.both_passes(each, args, {}) for each in (functools.partial(ours, own), theirs)]

    before = len(failures.reported)
    try:
        with calibration.apart(args[0].device):  # so that each kernel that it needs is checked
            calibration.both_passes(functools.partial(ours, own), args, {})()
        return len(failures.reported) == before and _is_faster(name, args[0], prepare)
    except failures.Postponed:
        raise
    except Exception as error:
        failures.report(error, op.__name__)
        return False
