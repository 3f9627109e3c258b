"""Starting a benchmark again with PyTorch at its best. It needs Linux, a C compiler and tcmalloc.

MKL runs its widest code only where it finds an Intel processor, so a one-line library tells it that it has. tcmalloc,
which PyTorch's tuning guide recommends, spares most page faults.
"""

import argparse
import ctypes.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_ANSWER = "int mkl_serv_intel_cpu_true(void) { return 1; }"
_LIBRARY = "mkl-at-full-speed.so"


def is_tuned() -> bool:
    return _LIBRARY in os.environ.get("LD_PRELOAD", "")


class Tuned(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        if is_tuned():
            return
        if not (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
            parser.error("--tuned needs tcmalloc, which Debian and Ubuntu package as libtcmalloc-minimal4")
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, _LIBRARY)
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"], input=_ANSWER.encode(), check=True
            )
            environment = os.environ | {"LD_PRELOAD": f"{library}:{tcmalloc}", "TCMALLOC_RELEASE_RATE": "0"}
            sys.exit(subprocess.run([sys.executable, *sys.orig_argv[1:]], env=environment).returncode)
