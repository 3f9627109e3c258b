"""A kernel that cannot be loaded or compiled never stops a step: its formula runs, with one warning."""

import functools
import importlib
import warnings
from typing import Any


class Unsuitable(Exception):
    """A kernel is the wrong tool for these shapes, which needs no warning."""


class _Warned:
    already = False


def report(error: Exception, formula: str) -> None:
    if not (_Warned.already or isinstance(error, Unsuitable)):
        reason = (str(error).strip().splitlines() or [""])[0]
        warnings.warn(
            f"{formula} runs as written, because its kernel does not compile ({type(error).__name__}: {reason}). "
            "Other formulas may too, without another warning.",
            stacklevel=3,
        )
        _Warned.already = True


@functools.cache
def loaded(module: str) -> Any:
    """This module of `kernels`, or None. Importing the library must not load Numba, so this is where that can fail."""
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except Exception as error:
        report(error, "a formula")
        return None
