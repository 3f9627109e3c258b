"""Using Numba's cache on disk where there is one, and only while its files are whole.

Numba loads machine code without checking it, so each function's files are kept beside a digest.
"""

import contextlib
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def _seal(files: list[Path]) -> str:
    """A digest of the files, and their names."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return "\n".join([digest, *[path.name for path in files]])


def _is_whole(seal: Path) -> bool:
    """This does not list the folder, which grows with every kernel that was ever compiled."""
    try:
        text = seal.read_text()
        return text == _seal([seal.with_name(name) for name in text.split("\n")[1:]])
    except (OSError, ValueError):
        return False


def compiled(function: Callable[..., Any], build: Callable[[Any, bool], Any]) -> Any:
    """`build(function, cache)`. The function's qualified name is unique to its code, its types and the processor."""
    try:
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
    except RuntimeError:  # no folder can be written to
        return build(function, False)
    name, python = function.__qualname__, f"py{sys.version_info.major}{sys.version_info.minor}"
    seal, files = folder / f"{name}.{python}.sha256", f"*.{name}-*.{python}*.nb[ic]"
    try:
        for path in () if _is_whole(seal) else folder.glob(files):
            path.unlink(missing_ok=True)
        result = build(function, True)
    except OSError:  # such as a full disk
        return build(function, False)
    if not _is_whole(seal):
        with contextlib.suppress(OSError):
            seal.write_text(_seal(sorted(folder.glob(files))))
    return result
