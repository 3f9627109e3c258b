"""Compile every Triton kernel for three generations of GPU, without one: python -m tests.kernels.triton.compiling

Each gets the dtype that it is mostly used with. This prints the registers that each kernel needs, and fails if one does
not compile, spills, or compiles again for a new shape.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import types
import warnings
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.cases import CASES
from tests.helpers import run
from tests.kernels.triton.models import busy_model, inputs_for
from torch_backprop import convert, kernels
from torch_backprop.kernels.triton import launch, trials

TARGETS = {75: torch.float16, 80: torch.float32, 90: torch.bfloat16}  # T4, A100 and H100


def resources(cubin):
    """Registers for each thread, and the bytes of its stack, which is where they spill."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return tuple(int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))


def compile_all(capability, dtype):
    """By kernel, each variant's resources. Nothing runs, so every result is garbage and no check can pass."""
    target, compiled = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
    )

    def compile_only(kernel, grid, *args, **constants):
        found = kernel.jit.warmup(*args, grid=grid, num_warps=kernel.warps, **constants)
        is_generated = kernel.jit.fn.__code__.co_filename.startswith("<")
        compiled[found.hash] = "pointwise, generated" if is_generated else found.name, found

    os.environ["TORCH_BACKPROP_KERNELS"] = "fused"
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*runs as written")
    with (
        mock.patch.object(launch.Kernel, "__call__", compile_only),
        mock.patch.object(kernels, "has_triton", return_value=True),
        mock.patch.object(trials, "agree", return_value=True),
    ):
        for case in CASES:
            run(case.module(True, dtype=dtype), *case.inputs(dtype=dtype), ours=True)
        for number, sizes in enumerate([(4, 8, 8), (3, 5, 7), (16, 40, 32), (2, 45, 33)]):
            before = set(compiled)
            run(convert(busy_model()).to(dtype), *inputs_for(*sizes, dtype=dtype), ours=True)
            assert not number or set(compiled) == before, [compiled[key][1].name for key in set(compiled) - before]
    found = collections.defaultdict(list)
    for name, kernel in compiled.values():
        found[name].append(resources(kernel.asm["cubin"]))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(TARGETS))
    chosen = parser.parse_args().capabilities
    with concurrent.futures.ProcessPoolExecutor(len(chosen), multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(compile_all, chosen, [TARGETS.get(each, torch.bfloat16) for each in chosen]))
    print(f"Triton {triton.__version__}. The most registers, and bytes spilt, of any variant.\n")
    print("| Kernel | Variants |", *[f"sm_{each} |" for each in chosen])
    print("|", *["--- |"] * (2 + len(chosen)))
    for name in sorted(results[0]):
        cells = ["{}, {} |".format(*map(max, zip(*each[name], strict=True))) for each in results]
        print(f"| {name} | {max(len(each[name]) for each in results)} |", *cells)
    sys.exit(any(spilt for each in results for variants in each.values() for _, spilt in variants))


if __name__ == "__main__":
    main()
