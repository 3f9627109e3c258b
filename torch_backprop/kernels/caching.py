"""Using Numba's cache on disk where there is one, and only while its files are whole.

Numba loads machine code without checking it, so each function's files are kept beside a digest.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def _digest(files: list[Path]) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


def compiled(function: Callable[..., Any], build: Callable[[Any, bool], Any]) -> Any:
    """`build(function, cache)`. The function's qualified name is unique to its code, its types and the processor."""
    try:
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
    except RuntimeError:  # no folder can be written to
        return build(function, False)
    name = function.__qualname__
    seal = folder / f"{name}.sha256"

    def files() -> list[Path]:
        return sorted(folder.glob(f"*.{name}-*.nb[ic]"))

    try:
        before = _digest(files())
        if not seal.exists() or seal.read_bytes() != before:
            for path in files():
                path.unlink(missing_ok=True)
        result = build(function, True)
    except OSError:  # such as a full disk
        return build(function, False)
    with contextlib.suppress(OSError):
        if (after := _digest(files())) != before or not seal.exists():
            seal.write_bytes(after)
    return result
