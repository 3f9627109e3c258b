"""Everything that needs a GPU, in one command: the tests, the fuzzer, training, and the steps' time and memory.

It needs no network. One failure does not stop the rest, and each part's output is kept in `--out`. Without a GPU it
rehearses on the CPU, by an accelerator's path, and the figures then mean nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import psutil
import torch

from benchmarks.everyday import EVERYDAY
from benchmarks.gpu_step import CONTENDERS, MODES, READY
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import WORKLOADS

_CHECKS_SHARE = 0.3  # of the time
_SECONDS_TO_TIME = 8  # for each step, once it is ready
_BYTES_FOR_A_STEP = 9 << 30  # of the GPU's memory, and of the host's

# What the tests do not cover, or what must be right before any timing counts.
_FIRST = (
    "tests/kernels/test_accelerators.py",
    "tests/kernels/triton",
    "tests/memory",
    "tests/conversion/test_models.py",
    "tests/conversion/test_sizes.py",
    "tests/training",
)
_PROPERTIES = "values_and_gradients or half_precision or autocast or any_strides or input_strides or checkpointing"


class Job:
    def __init__(self, name: str, out: Path, *arguments: object) -> None:
        self.name, self.log = name, out / f"{name}.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-u", "-m", *map(str, arguments)]
            self.process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=subprocess.STDOUT, text=True)

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def wait(self, deadline: float, for_line: str | None = None) -> bool:
        """False if it had to be stopped."""
        while self.process.poll() is None and for_line not in self.lines():
            if time.monotonic() > deadline:
                self.stop()
                return False
            time.sleep(0.2)
        return True

    def stop(self) -> None:
        """After an interrupt, pytest still says what has failed so far."""
        family = [*self.process.children(recursive=True), self.process]
        self.process.send_signal(signal.SIGTERM if psutil.WINDOWS else signal.SIGINT)
        for each in psutil.wait_procs(family, timeout=5)[1]:
            each.kill()


def check(device: str, out: Path, deadline: float) -> bool:
    """The parts run at once. True unless one failed."""
    seconds, workers = deadline - time.monotonic(), max((os.cpu_count() or 1) // 2 - 2, 1)
    pytest = "pytest", "--accelerator", "-p", "no:cacheprovider", "-rfE", "--tb=short"
    train = "torch_backprop", "train", "--model", "cnn", "--amp", "--epochs", 2
    jobs = [
        Job("scenarios", out, *pytest, "-n", min(workers, 3), *_FIRST),
        Job("properties", out, *pytest, "-n", workers, "tests/properties/test_twins.py", "-k", _PROPERTIES),
        Job("fuzzer", out, "tests.fuzzing", "--device", device, "--seconds", 0.6 * seconds, "--seed", 0),
        Job("train", out, *train, "--device", device, "--out", out / "run"),
    ]
    print_header(device, "Check", "Result", "Its last line")
    passed = True
    for job in jobs:
        result = "unfinished" if not job.wait(deadline) else "FAILED" if job.process.returncode else "passed"
        passed &= result == "passed"
        print_row([job.name, result, next((line for line in reversed(job.lines()) if line.strip()), "")[-110:]])
    return passed


def measure(names: list[str], batches: int, device: str, out: Path, deadline: float) -> dict[str, Any]:
    """Compiling takes most of the time, so several steps get ready at once. Then each is timed alone."""
    memory = [psutil.virtual_memory().available, *(torch.cuda.mem_get_info()[:1] if device == "cuda" else ())]
    together = max(min((os.cpu_count() or 1) // 2, min(memory) // (batches * _BYTES_FOR_A_STEP)), 1)
    waves, results = [names[start : start + together] for start in range(0, len(names), together)], {}
    for number, wave in enumerate(waves):
        seconds = (deadline - time.monotonic()) / (len(waves) - number) - _SECONDS_TO_TIME * len(wave)
        ready = min(time.monotonic() + max(seconds, 60), deadline)
        options = device, batches, time.time() + 0.85 * seconds
        jobs = [Job(name, out, "benchmarks.gpu_step", name, *options) for name in wave]
        for job in [job for job in jobs if job.wait(ready, READY) and job.process.poll() is None]:
            job.process.stdin.close()
            job.wait(min(time.monotonic() + 8 * _SECONDS_TO_TIME, deadline))
        for job in jobs:
            found = [json.loads(line) for line in job.lines() if line.startswith('{"mode"')]
            results[job.name] = {each["mode"]: each for each in found}
    return results


def report(results: dict[str, Any], mode: str, device: str) -> None:
    print(f"\n{mode}, ", end="")
    print_header(device, "Step", *[f"{name}, ms" for name in CONTENDERS], "Over eager", "Over the best", "Held", "Peak")
    speeds = []
    for name, modes in results.items():
        times, sizes = [modes.get(mode, {}).get(key, {}) for key in ("seconds", "bytes")]
        cells = [f"{times[each] * 1e3:.1f}" if each in times else "n/a" for each in CONTENDERS]
        if "ours" in times and "eager" in times:
            ours = times.pop("ours")
            speeds.append((times["eager"] / ours, min(times.values()) / ours))
            cells += [f"{speed:.2f}x" for speed in speeds[-1]]
            cells += [f"{mine / max(stock, 1):.2f}" for mine, stock in zip(sizes["ours"], sizes["eager"], strict=True)]
        print_row([name, *cells])
    if speeds:
        means = [f"{geometric_mean(column):.2f}x" for column in zip(*speeds, strict=True)]
        print_row(["Geometric mean", *[""] * len(CONTENDERS), *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS | EVERYDAY))
    parser.add_argument("--minutes", type=float, default=7.5, help="what is unfinished by then is stopped")
    parser.add_argument("--batches", type=int, default=1, help="this many times the batch that needs about 5 GiB")
    parser.add_argument("--only", choices=("checks", "steps"))
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("gpu-%Y%m%d-%H%M%S")))
    options, start = parser.parse_args(), time.monotonic()

    device, seconds = "cuda" if torch.cuda.is_available() else "cpu", 60 * options.minutes
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if device == "cpu":
        print("There is no GPU, so this is a rehearsal.\n")
        os.environ["TORCH_BACKPROP_KERNELS"] = "aten"
    passed = True
    if options.only != "steps":
        os.environ["TORCH_HOME"] = str(options.out / "checks")  # choices made on a busy GPU must not be kept
        passed = check(device, options.out, start + seconds * (1 if options.only else _CHECKS_SHARE))
    if options.only != "checks":
        os.environ["TORCH_HOME"] = str(options.out / "steps")
        results = measure(options.workloads, options.batches, device, options.out, start + seconds)
        (options.out / "steps.json").write_text(json.dumps(results, indent=1))
        for mode in MODES:
            report(results, mode, device)
        passed &= all("ours" in each.get(mode, {}).get("seconds", {}) for each in results.values() for mode in MODES)
    print(f"\n{time.monotonic() - start:.0f} s. Each part's output is in {options.out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
