"""Time the training steps beside stock PyTorch."""

import torch
from matplotlib.figure import Figure

from benchmarks.blind import BLIND, CRASHES
from benchmarks.contenders import prepare
from benchmarks.everyday import EVERYDAY
from benchmarks.timing import interleaved, machine, parser_for, print_header, print_row
from benchmarks.workloads import WORKLOADS, placed

STEPS = WORKLOADS | EVERYDAY | BLIND


def draw(speeds: dict[str, dict[str, float]], names: list[str], title: str, path: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(names)
    for number, name in enumerate(names):
        bars = {place + number * width: each[name] for place, each in enumerate(speeds.values()) if name in each}
        colour = "darkorange" if name == "ours" else str(0.8 - 0.2 * number)
        axes.bar_label(axes.bar(list(bars), bars.values(), width, label=name, color=colour), fmt="{:.1f}", fontsize=8)
    axes.set_xticks([place + (0.84 - width) / 2 for place in range(len(speeds))], speeds)
    axes.set(ylabel=f"speed over {names[0]}", title=title)
    axes.margins(y=0.25)
    axes.legend(ncols=len(names), loc="upper right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(STEPS))
    for name, steps in (("everyday", EVERYDAY), ("blind", BLIND)):
        parser.add_argument(
            f"--{name}", dest="chosen", action="store_const", const=steps, help=f"the steps of {name}.py"
        )
    parser.add_argument("--bfloat16", dest="mode", action="store_const", const="bfloat16", default="train")
    parser.add_argument("--against", nargs="+", default=["eager", "channels-last", "compile"])
    parser.add_argument("--seconds", type=float, default=10, help="spent timing each workload")
    parser.add_argument("--rounds", type=int, default=7, help="the fewest turns that each contender gets")
    parser.add_argument("--batches", type=int, default=1, help="a batch this many times as large, to fill a GPU")
    parser.add_argument("--chart", metavar="FILE", help="also draw the table")
    options = parser.parse_args()

    names, speeds = [*options.against, "ours"], {}
    print_header(options.device, "Step", *(f"{name}, ms" for name in names), f"Over {names[0]}", "Over the best")
    for workload in options.chosen or options.workloads:
        torch.manual_seed(0)
        built = placed(STEPS[workload](), options.device, options.batches)
        safe = [name for name in names if (workload, name) not in CRASHES]
        steps = {name: step for name in safe if (step := prepare(name, *built, options.mode))}
        times = interleaved(steps, options.seconds, options.rounds)
        best = min(seconds for name, seconds in times.items() if name != "ours")
        cells = [f"{times[name] * 1e3:.1f}" if name in times else "n/a" for name in names]
        print_row([workload, *cells, f"{times[names[0]] / times['ours']:.2f}x", f"{best / times['ours']:.2f}x"])
        speeds[workload] = {name: times[names[0]] / seconds for name, seconds in times.items()}
    if options.chart:
        draw(speeds, names, machine(options.device), options.chart)


if __name__ == "__main__":
    main()
