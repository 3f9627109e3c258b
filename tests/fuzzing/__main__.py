"""Fuzz for longer than the tests do, and print each program that differs from stock PyTorch."""

import argparse
import collections
import contextlib
import gc
import math
import sys
import time

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.fuzzing.comparison import Difference, compare
from tests.fuzzing.programs import programs

ROUND = 1000  # Hypothesis remembers every example of a run


class Done(BaseException):
    """Hypothesis lets this through."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000, help="how many different ones that stock PyTorch runs")
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    options, counts, seen = parser.parse_args(), collections.Counter(), set()

    deadline = time.monotonic() + options.seconds
    torch.backends.cudnn.allow_tf32 = False

    def is_done():
        return counts["compared"] >= options.programs or time.monotonic() > deadline

    def check(program):
        if is_done():
            raise Done
        if hash(program[:5]) in seen:
            return
        seen.add(hash(program[:5]))
        try:
            run = compare(program := program._replace(device=options.device))
        except Difference as difference:
            print(f"\n# {difference}\n{program!r}", flush=True)
            counts.update(("compared", "different"))
            return
        counts.update(
            {"compared": 1, "ran our backward": bool(run.ran), "replayed": bool(run.replays)}
            if run
            else ["refused by stock"]
        )

    every = settings(
        max_examples=ROUND,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    gc.freeze()  # Numba's compiler would otherwise keep the collector walking through PyTorch
    number = 0
    while not is_done():
        with contextlib.suppress(Done):
            seed(f"{options.seed} {number}")(every(given(programs())(check)))()
        number += 1
        print(f"# seed {options.seed}:", ", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    sys.exit(counts["different"] > 0)


if __name__ == "__main__":
    main()
