"""Saying why a formula runs as written. A kernel that cannot be loaded or compiled never stops a step."""

import functools
import warnings


class Unsuitable(Exception):
    """A kernel is the wrong tool for these shapes, which needs no warning."""


class _Warned:
    already = False


def report(error: Exception, formula: str) -> None:
    if not _Warned.already:
        reason = (str(error).strip().splitlines() or [""])[0]
        warnings.warn(
            f"{formula} runs as written, because its kernel does not compile ({type(error).__name__}: {reason}). "
            "Other formulas may too, without another warning.",
            stacklevel=3,
        )
        _Warned.already = True


@functools.cache
def report_edit(edited: str, formula: str) -> None:
    warnings.warn(f"{edited} was edited, so {formula} runs as written, without its kernel", stacklevel=5)
