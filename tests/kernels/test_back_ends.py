"""Every formula, crossed with every back end that implements it, on the calls that the cases make."""

import collections
import functools
from unittest import mock

import pytest
import torch

from tests.cases import CASES
from tests.helpers import assert_all_near, kernels, run
from tests.kernels.write_tested import formulas
from torch_backprop.core import extensions, paths, pointwise, private
from torch_backprop.core.formulas import as_written
from torch_backprop.core.variants import as_tuple
from torch_backprop.kernels import ACCELERATOR, Planner
from torch_backprop.kernels.aten import attention, linear
from torch_backprop.kernels.aten import pointwise as slices
from torch_backprop.kernels.cpu.matmul import zero_rows
from torch_backprop.kernels.failures import Unsuitable
from torch_backprop.layers import arithmetic
from torch_backprop.memory.packing import pack, unpack

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@functools.cache
def calls():
    """By formula, the arguments of its calls. One case runs with kernels, so that it packs what it saves."""
    found, run_kernel = collections.defaultdict(list), extensions.run_kernel

    def note(target, args, out):
        found[target].append(private.map_tensors(lambda x: x.detach().clone(), args))
        return NotImplemented if paths.kernel_policy() == "never" else run_kernel(target, args, out)

    with mock.patch.object(extensions, "run_kernel", note), mock.patch.object(paths, "PACKING_ELEMENTS", 1):
        for case in CASES:
            with kernels("never" if case.name != "MaxPool2d(2)" else "auto"):
                run(case.module(True, dtype=torch.float32), *case.inputs(dtype=torch.float32), ours=True)
    return found


def copied(args, dtype=torch.float32):
    return private.map_tensors(lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True), args)


def written(target, args):
    if isinstance(target, pointwise):
        return as_written(target.function, args[1], None, *args[2:])
    return target.function(*args)


def test_the_cases_call_every_formula():
    assert [each.__name__ for each in formulas() if each not in calls()] == []


def left_to_pytorch(target, implementation):
    return implementation.device == "cuda" and target in (arithmetic.identity, arithmetic.multiply_backward)


# Those that fuse are compared in `memory/test_backward.py`, and the one that skips rows in `cpu/test_matmul.py`.
PAIRS = [
    (target, each)
    for target in formulas()
    for each in target.implementations
    if not (left_to_pytorch(target, each) or each.fuses or each.kernel is zero_rows.plan)
]


def name_of(pair):
    return f"{pair[0].__name__}-{pair[1].device or 'aten'}"


@pytest.mark.parametrize("pair", PAIRS, ids=name_of)
def test_a_kernel_gives_what_its_formula_gives(pair, always, monkeypatch):
    (target, implementation), on_cuda = pair, pair[1].device == "cuda"
    examples = calls()[target][: 3 if on_cuda and isinstance(target, pointwise) else None]
    if on_cuda and torch.cuda.is_available():
        examples = private.map_tensors(lambda x: x.cuda(), examples)
    for module, name in ((paths, "BLOCK_ON_CPU"), (attention, "WEIGHTS_ON_CPU"), (slices, "_SLICE_ELEMENTS")):
        monkeypatch.setattr(module, name, 3)
    monkeypatch.setattr(linear, "OUTER_PRODUCT_ELEMENTS", 3)
    accepted = 0
    for args in examples:
        kernel, mine = implementation.kernel, copied(args, (implementation.dtypes or [torch.float32])[0])
        exact = copied(mine, torch.float64)
        if isinstance(target, pointwise) and implementation.device != ACCELERATOR:
            mine = private.map_tensors(lambda x: pack(x) if x.dtype is torch.bool else x, mine)
        try:
            got = (kernel.plan(*mine) if isinstance(kernel, Planner) else kernel)(*mine)
        except Unsuitable:
            continue
        if got is NotImplemented:
            continue
        with kernels("never"):
            want = written(target, exact)
        if isinstance(target, pointwise) and args[1]:  # a sum may cancel, so its error is measured beside its terms
            sizes = map(args[1].of, map(torch.abs, as_tuple(as_written(target.function, None, None, *exact[2:]))))
            for one, other, size in zip(as_tuple(got), as_tuple(want), sizes, strict=True):
                assert one.shape == other.shape
                assert (one - other).norm() <= 1e-6 * size.norm()
        else:
            assert_all_near(private.tensor_leaves(list(map(unpack, as_tuple(got)))), private.tensor_leaves(want))
        if not isinstance(target, pointwise):  # some move running averages
            assert_all_near(private.tensor_leaves(mine), private.tensor_leaves(exact))
        accepted += 1
    assert accepted
