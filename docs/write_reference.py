"""Write reference.md from the docstrings of the layers and losses: python docs/write_reference.py"""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from torch_backprop import layers, losses, nn
from torch_backprop.core import Function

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


def names_from(module: ModuleType, namespace: ModuleType) -> str:
    names = [name for name, each in vars(namespace).items() if getattr(each, "__module__", None) == module.__name__]
    return ", ".join(f"`{name}`" for name in sorted(names))


def section(module: ModuleType) -> Iterator[str]:
    own = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    ops = [each for each in own if issubclass(each, Function)]
    exported = {"Modules": names_from(module, nn), "Functionals": names_from(module, nn.functional)}
    if ops or any(exported.values()):
        path = module.__name__.replace(".", "/") + ".py"
        yield f"### [{module.__name__.rpartition('.')[2].replace('_', ' ').capitalize()}](../{path})"
        yield as_markdown(module.__doc__)
        yield from (f"{kind}: {names}" for kind, names in exported.items() if names)
        yield from (f"**{op.__name__.removesuffix('Function')}.** {as_markdown(op.__doc__)}" for op in ops)


def page() -> str:
    paragraphs = [INTRODUCTION.strip()]
    for title, package in {"Layers": layers, "Losses": losses}.items():
        paragraphs.append(f"## {title}")
        for found in pkgutil.iter_modules(package.__path__):
            paragraphs += section(importlib.import_module(f"{package.__name__}.{found.name}"))
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
