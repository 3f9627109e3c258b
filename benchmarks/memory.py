"""Measure the memory of the training steps as Linux counts it, so that nothing can hide on a context or in a cache.

Held is the growth in resident memory from before the forward pass to after it. Peak is the high-water mark of the whole
step above the same start, parameter gradients included. Each figure comes from a process of its own.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.contenders import Step, prepare
from benchmarks.timing import interleaved, print_header, print_row
from benchmarks.workloads import WORKLOADS, residual

MIB = 1 << 20


def resident(field: str = "VmRSS") -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def build(workload: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    return residual(int(workload)) if workload.isdigit() else WORKLOADS[workload]()


def measure_here(step: Step) -> tuple[int, int]:
    step.model.zero_grad()
    gc.collect()
    start = resident()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    loss = step.loss()
    held = resident() - start
    loss.backward()
    return held, resident("VmHWM") - start


def measure(workload: str, contender: str) -> tuple[int, int]:
    # With this threshold glibc hands every freed tensor straight back to the system.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}
    command = [sys.executable, "-m", __spec__.name, workload, "--child", contender]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def report(workload: str, contenders: list[str], seconds: float) -> None:
    built = build(workload)
    times = interleaved({name: step for name in contenders if (step := prepare(name, *built))}, seconds, least=5)
    sizes = {name: measure(workload, name) for name in times}
    for name, (held, peak) in sizes.items():
        cells = [
            f"{size / MIB:.1f} ({size / stock:.3f})" for size, stock in zip((held, peak), sizes["eager"], strict=True)
        ]
        label = f"{workload} blocks" if workload.isdigit() else workload
        print_row([label, name, *cells, f"{times[name] * 1e3:.0f} ({times[name] / times['eager']:.2f})"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS), help="or a number, for a residual net that deep"
    )
    parser.add_argument("--against", nargs="*", default=["checkpoint", "compile", "compile, budget 0.5"])
    parser.add_argument("--seconds", type=float, default=5, help="spent timing each workload")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.child:
        step = prepare(options.child, *build(options.workloads[0]))
        print(json.dumps(sorted(measure_here(step) for _ in range(3))[1]))
        return
    print_header("Step", "Run as", "Held, MiB (of eager)", "Peak, MiB (of eager)", "Time, ms (of eager)")
    for workload in options.workloads:
        report(workload, ["eager", *options.against, "ours"], options.seconds)


if __name__ == "__main__":
    main()
