"""Write reference.md from the docstrings of the layers and losses: python docs/write_reference.py"""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch_backprop import layers, losses
from torch_backprop.core import Function
from torch_backprop.core.routing import OPS
from torch_backprop.core.twins import MODULES
from torch_backprop.nn.twin_modules import TWIN_CLASSES

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference of layers and losses

Each op's formula, its backward pass, and what it saves, though [replay](memory.md) often holds a recipe instead. `dy`
is the gradient that reaches the output, and `'` transposes. [Layers and losses](layers.md) says how they differ from
PyTorch's. `python docs/write_reference.py` writes this page from the docstrings.
"""


def as_markdown(docstring: str) -> str:
    """Asterisks and angle brackets are mathematics, except in code."""
    parts = re.split(r"(`[^`]*`|^    .*)", inspect.cleandoc(docstring), flags=re.MULTILINE)
    return "".join(part if number % 2 else re.sub(r"([*<$])", r"\\\1", part) for number, part in enumerate(parts))


def names(values: Iterable[Any]) -> str:
    return ", ".join(f"`{name}`" for name in sorted({each.__name__ for each in values}))


def section(module: ModuleType) -> Iterator[str]:
    own = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    if ops := [each for each in own if issubclass(each, Function)]:
        functionals = [twin for twin, op in OPS.items() if op in ops]
        modules = [kind for kind, twins in MODULES.items() if twins[0] in functionals]
        title = " / ".join(module.__name__.split(".")[2:]).replace("_", " ")
        yield f"### [{title.capitalize()}](../{module.__name__.replace('.', '/')}.py)"
        yield as_markdown(module.__doc__)
        exported = {"Modules": modules, "Functionals": functionals}
        yield from (f"{kind}: {names(values)}" for kind, values in exported.items() if values)
        yield from (f"**{op.__name__.removesuffix('Function')}.** {as_markdown(op.__doc__)}" for op in ops)


def page() -> str:
    paragraphs = [INTRODUCTION.strip()]
    for title, package in {"Layers": layers, "Losses": losses}.items():
        paragraphs.append(f"## {title}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            paragraphs += section(importlib.import_module(found.name))
    paragraphs.append("## Composed of the above")
    paragraphs.append(names(kind for kind in TWIN_CLASSES if kind not in MODULES))
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
