"""What `check` found."""

import dataclasses
import textwrap
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    """One fault. `error` is relative to the gradient's size, where there is one to measure."""

    argument: str
    cause: str  # a word or two for programs, such as "sign"
    message: str
    error: float | None = None
    layer: str | None = None

    def __str__(self) -> str:
        return self.message if self.layer is None else f"In layer {self.layer}: {self.message}"


@dataclass(repr=False)
class Report:
    subject: str
    errors: dict[str, float] = field(default_factory=dict)  # the largest that each argument showed
    findings: list[Finding] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # what could not be checked, and why
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """No fault was found. `undecided` says what was left unchecked."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        if self.findings:
            verdict = "the backward pass is wrong."
        elif self.errors:
            names = ", ".join(self.errors) if len(self.errors) <= 6 else f"{len(self.errors)} arguments"
            verdict = f"the gradients of {names} are right, to {max(self.errors.values()):.0e}."
        else:
            verdict = "cannot decide whether the gradients are right."
        lines = [*map(str, self.findings), *(f"Cannot decide: {each}" for each in self.undecided), *self.notes]
        bullets = (textwrap.fill(line, 100, initial_indent="- ", subsequent_indent="  ") for line in lines)
        return "\n".join([f"{self.subject}: {verdict}", *bullets])


def percent(error: float) -> str:
    if error >= 10:
        return f"{error:.3g} times its size"
    return f"{error:.0%}" if error >= 0.1 else f"{100 * error:.2g}%"


def one_line(error: Exception) -> str:
    return f"{type(error).__name__} ({textwrap.shorten(str(error), 100, placeholder=' ...')})"
