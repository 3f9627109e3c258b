"""Saying why a formula runs as written. A kernel that cannot be loaded or compiled, or is wrong, never stops a step."""

import functools
import warnings


class Unsuitable(Exception):
    """A kernel is the wrong tool for these shapes, which needs no warning."""


class Postponed(Exception):
    """A kernel cannot have its first trial during this call, and may during a later one."""


class _Warned:
    already = False


reported: list[str] = []  # the formula, each time that a kernel has failed


def report(error: Exception, formula: str) -> None:
    reported.append(formula)
    if not _Warned.already:
        reason = (str(error).strip().splitlines() or [""])[0]
        warnings.warn(
            f"{formula} runs as written or on PyTorch's op, because its kernel failed ({type(error).__name__}: "
            f"{reason}). Other formulas may too, without another warning.",
            stacklevel=3,
        )
        _Warned.already = True


@functools.cache
def report_edit(edited: str, formula: str) -> None:
    warnings.warn(f"{edited} was edited, so {formula} runs as written, without its kernel", stacklevel=5)
