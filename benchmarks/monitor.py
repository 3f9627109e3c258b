"""Time a training step with the monitor attached at its defaults, beside the same step without it."""

import functools
import statistics
import tempfile

import torch

import torch_backprop as tb
from benchmarks.contenders import Step, prepare
from benchmarks.timing import parser_for, print_header, print_row, timed
from benchmarks.workloads import WORKLOADS, placed

EVERY = 50  # half the default, for more logged steps to time


def costs(workload: str, contender: str, steps: int, device: str) -> tuple[float, float, float]:
    """The plain step's seconds, and what an ordinary and a logged step add to that, as shares of it."""
    built = placed(WORKLOADS[workload](), device)
    plain, watched = prepare(contender, *built), prepare(contender, *built)
    extra: dict[bool, list[float]] = {False: [], True: []}
    plain_times = []

    def run(step: Step) -> None:
        step()
        if logged and step is watched:  # so that the writer's thread does its work in the step that caused it
            monitor.writer.flush()

    with tempfile.TemporaryDirectory() as folder, tb.Monitor(watched.model, folder, every=EVERY) as monitor:
        for number in range(steps):
            logged, times = monitor.step % monitor.every == 0, {}
            for step in (plain, watched)[:: 1 if number % 2 else -1]:
                times[step] = timed(functools.partial(run, step))
            plain_times.append(times[plain])
            extra[logged].append(times[watched] - times[plain])
    seconds = statistics.mean(plain_times)  # means, because a median would hide the few steps that do more
    return seconds, statistics.mean(extra[False]) / seconds, statistics.mean(extra[True]) / seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "vgg"])
    parser.add_argument("--run-as", nargs="+", default=["ours", "eager"])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    print_header(
        options.device,
        "Step",
        "Run as",
        "Alone, ms",
        "An ordinary step adds",
        "A logged step adds",
        "Average at every=100",
    )
    for workload in options.workloads:
        for contender in options.run_as:
            torch.manual_seed(0)
            seconds, ordinary, logged = costs(workload, contender, options.steps, options.device)
            average = (99 * ordinary + logged) / 100
            print_row(
                [workload, contender, f"{seconds * 1e3:.1f}", f"{ordinary:.1%}", f"{logged:.0%}", f"{average:.1%}"]
            )


if __name__ == "__main__":
    main()
