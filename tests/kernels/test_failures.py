"""A kernel that cannot be compiled or cached never stops a step."""

import shutil
from pathlib import Path

import pytest

import torch_backprop
from tests.helpers import python

ONE_KERNEL = """
import torch, torch_backprop as tb
x = torch.randn(64, 64)
assert torch.allclose(tb.nn.Softsign()(x), torch.nn.functional.softsign(x))
"""

A_STEP = """
import warnings, torch
from torch import nn
{sabotage}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import torch_backprop as tb
    from tests.helpers import assert_all_near, run
    layers = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.Conv2d(32, 8, 1), nn.AvgPool2d(2), nn.Softmax(1)
    model, x = nn.Sequential(*layers), torch.randn(16, 16, 66, 66, requires_grad=True)
    want = run(model, x, ours=False)
    assert_all_near(run(tb.convert(model), x, ours=True)[:3], want[:3], 1e-4)
print(sum("runs as written" in str(each.message) for each in caught))
"""


@pytest.mark.parametrize(
    "sabotage",
    [
        "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'",
        "import sys; sys.modules['numba'] = None",
        "import numba; numba.njit = None",
        "del torch._C._storage_Use_Count, torch._C._dynamo.guards._empty_strided_cpu",
    ],
    ids=["JIT off", "no Numba", "unknown Numba", "unknown torch"],
)
def test_the_formulas_run_with_one_warning(sabotage):
    assert python("-c", A_STEP.format(sabotage=sabotage)).stdout.strip() == "1"


def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path):
    def compiles():
        result = python("-W", "error::UserWarning", "-c", ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
        return "compiling" in result.stderr

    assert compiles()
    (index,) = tmp_path.rglob("*evaluate*.nbi")
    index.write_bytes(b"")
    for path in tmp_path.rglob("*entry*.nbc"):  # still a valid pickle, but not valid machine code
        data = path.read_bytes()
        start = data.index(b"\x7fELF") + 64 if b"\x7fELF" in data else len(data) // 4
        path.write_bytes(data[:start] + bytes(300) + data[start + 300 :])
    assert compiles()
    assert not compiles()


def test_with_nowhere_to_write_kernels_still_compile(tmp_path):
    package, blocker = tmp_path / "torch_backprop", tmp_path / "a-file"
    shutil.copytree(Path(torch_backprop.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [blocker, *[each.parent / "__pycache__" for each in package.rglob("__init__.py")]]:
        path.touch()  # root may write anywhere, but cannot make a folder where a file is
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker))
    result = python("-W", "error::UserWarning", "-c", ONE_KERNEL, cwd=tmp_path, PYTHONPATH=str(tmp_path), **places)
    assert "compiling" in result.stderr
