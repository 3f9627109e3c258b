"""Interleaved timing, and the tables that the benchmarks print."""

import argparse
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.tuning import Tuned, is_tuned


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tuned", action=Tuned, nargs=0, help="with PyTorch at its best, for every contender")
    return parser


def timed(run: Callable[[], object]) -> float:
    """Seconds, including whatever the run left a GPU to finish."""
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleaved(runs: Mapping[str, Callable[[], object]], seconds: float, least: int = 7) -> dict[str, float]:
    """Median seconds for each run. They take turns, so that drift in the machine's speed falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least or time.perf_counter() < deadline:
        for name, run in runs.items():
            times[name].append(timed(run))
        rounds += 1
    return {name: statistics.median(each) for name, each in times.items()}


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else [platform.processor()]
    processor = f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}{', tuned' * is_tuned()}"


def print_header(device: str, *columns: str) -> None:
    print(f"{machine(device)}\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
