"""Reading how much memory is in use: as Linux counts it, or as PyTorch's allocator does on a GPU."""

import ctypes
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

MIB = 1 << 20


class Gauge:
    """Counts bytes from the moment that it is made."""

    def __init__(self, device: str) -> None:
        gc.collect()
        self._on_gpu, self._start = device == "cuda", 0
        self._start = self.now()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark

    def now(self) -> int:
        return (torch.cuda.memory_allocated() if self._on_gpu else _resident("VmRSS")) - self._start

    def peak(self) -> int:
        return (torch.cuda.max_memory_allocated() if self._on_gpu else _resident("VmHWM")) - self._start


def _resident(field: str) -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def from_a_child(module: str, *arguments: object) -> Any:
    """The JSON that the module prints, in a process that hands every freed tensor straight back to the system."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "0"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
