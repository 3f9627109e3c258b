"""Measure the memory of the training steps as Linux counts it, so that nothing can hide on a context or in a cache.

Held is the growth in resident memory from before the forward pass to after it. Peak is the high-water mark of the whole
step above the same start, parameter gradients included. Each figure comes from a process of its own.
"""

import argparse
import json

import torch

from benchmarks.contenders import Step, prepare
from benchmarks.everyday import EVERYDAY
from benchmarks.gauge import MIB, Gauge, from_a_child
from benchmarks.timing import interleaved, parser_for, print_header, print_row
from benchmarks.workloads import WORKLOADS, Workload, placed, residual


def build(workload: str, options: argparse.Namespace) -> Workload:
    torch.manual_seed(0)
    built = residual(int(workload)) if workload.isdigit() else (WORKLOADS | EVERYDAY)[workload]()
    return placed(built, options.device, options.batches)


def measure(step: Step, device: str) -> tuple[int, int]:
    step.model.zero_grad()
    gauge = Gauge(device)
    loss = step.forward()
    held = gauge.now()
    loss.backward()
    return held, gauge.peak()


def report(workload: str, options: argparse.Namespace) -> None:
    built, contenders = build(workload, options), ["eager", *options.against, "ours"]
    times = interleaved({name: step for name in contenders if (step := prepare(name, *built))}, options.seconds, 5)
    torch.cuda.empty_cache()
    place = "--device", options.device, "--batches", options.batches
    sizes = {name: from_a_child(__spec__.name, workload, "--child", name, *place) for name in times}
    for name, (held, peak) in sizes.items():
        cells = [
            f"{size / MIB:.1f} ({size / stock:.3f})" for size, stock in zip((held, peak), sizes["eager"], strict=True)
        ]
        label = f"{workload} blocks" if workload.isdigit() else workload
        print_row([label, name, *cells, f"{times[name] * 1e3:.0f} ({times[name] / times['eager']:.2f})"])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS), help="or a number, for a residual net that deep"
    )
    parser.add_argument("--against", nargs="*", default=["checkpoint", "compile", "compile, budget 0.5"])
    parser.add_argument("--seconds", type=float, default=5, help="spent timing each workload")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--batches", type=int, default=1, help="a batch this many times as large, to fill a GPU")
    options = parser.parse_args()

    if options.child:
        step = prepare(options.child, *build(options.workloads[0], options))
        print(json.dumps(sorted(measure(step, options.device) for _ in range(3))[1]))
        return
    print_header(
        options.device, "Step", "Run as", "Held, MiB (of eager)", "Peak, MiB (of eager)", "Time, ms (of eager)"
    )
    for workload in options.workloads:
        report(workload, options)


if __name__ == "__main__":
    main()
