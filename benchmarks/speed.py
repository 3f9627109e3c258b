"""Time the training steps beside stock PyTorch."""

import torch

from benchmarks.contenders import prepare
from benchmarks.timing import interleaved, parser_for, print_header, print_row
from benchmarks.workloads import WORKLOADS, placed


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--against", nargs="+", default=["eager", "channels-last", "compile"])
    parser.add_argument("--seconds", type=float, default=10, help="spent timing each workload")
    parser.add_argument("--batches", type=int, default=1, help="a batch this many times as large, to fill a GPU")
    options = parser.parse_args()

    names = [*options.against, "ours"]
    print_header(options.device, "Step", *(f"{name}, ms" for name in names), f"Over {names[0]}", "Over the best")
    for workload in options.workloads:
        torch.manual_seed(0)
        built = placed(WORKLOADS[workload](), options.device, options.batches)
        times = interleaved({name: step for name in names if (step := prepare(name, *built))}, options.seconds)
        best = min(seconds for name, seconds in times.items() if name != "ours")
        cells = [f"{times[name] * 1e3:.1f}" if name in times else "n/a" for name in names]
        print_row([workload, *cells, f"{times[names[0]] / times['ours']:.2f}x", f"{best / times['ours']:.2f}x"])


if __name__ == "__main__":
    main()
