"""Noticing that a formula was edited, in its source or at run time, so that the edit takes effect at every size.

A formula reaches the functions and constants that it names, the methods of its arguments, and whatever those reach.
`tested.txt` has a digest of each of them as the hand-written kernels were tested against it.
"""

import ast
import dis
import functools
import hashlib
import inspect
import itertools
import operator
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from torch_backprop.core import formula

TESTED = Path(__file__).with_name("tested.txt")
_PASSES = ("forward", "backward")
_BY_VERSION = ("PASSES_AT_THE_BOUND", "_FUSED_RANKS")  # constants that follow PyTorch's
_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "ctx")


class Reach:
    """All that an op, a formula or a function reaches, given its arguments' classes, apart from the `skipped` ones."""

    def __init__(self, root: Any, classes: Iterable[type] = (), skipped: tuple[type, ...] = ()) -> None:
        self.parts: dict[str, Any] = {}  # by the name under which each was found
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._owners: dict[Any, None] = dict.fromkeys(filter(_is_followed, classes))  # classes and modules
        self._names = set(_PASSES)
        self._visit(_name(root), root)
        seen: set[tuple[Any, str]] = set()
        while members := [pair for pair in itertools.product(self._owners, sorted(self._names)) if pair not in seen]:
            seen.update(members)
            for owner, name in members:
                if hasattr(owner, name) and not _is_skipped(owner, name, skipped):
                    self._visit(f"{_name(owner)}.{name}", self._attribute(owner, name))
        reads = [(dict.get, *each) for each in (({}, "", None), *self._globals)]
        *self._reads, self._values = zip(*reads, *[(getattr, *each) for each in self._attributes], strict=True)

    def _attribute(self, owner: Any, name: str) -> Any:
        self._attributes.append((owner, name, value := getattr(owner, name)))
        return value

    def _visit(self, where: str, value: Any) -> None:
        if where in self.parts:
            return
        if isinstance(value, (formula, property)):
            value = self._attribute(value, "function" if isinstance(value, formula) else "fget")
        if isinstance(value, FunctionType) and not _is_followed(value):  # a twin, or a cached function
            value = inspect.unwrap(value, stop=lambda each: isinstance(each, FunctionType) and _is_followed(each))
        self.parts[where] = value
        if isinstance(value, FunctionType) and _is_followed(value):
            self._attribute(value, "__defaults__")
            attributes, names = names_in(self._attribute(value, "__code__"))
            self._names.update(attributes)
            for name in [name for name in names if name in value.__globals__ and name not in _BY_VERSION]:
                self._globals.append((value.__globals__, name, value.__globals__[name]))
                self._visit(f"{_home(value)}.{name}", value.__globals__[name])
        elif isinstance(value, (type, ModuleType)) and _is_followed(value):
            self._owners[value] = None

    def is_current(self) -> bool:
        """False once any part has been replaced. Every call of a kernel asks, so this loops in C."""
        try:
            return all(map(operator.is_, map(operator.call, *self._reads), self._values))
        except AttributeError:
            return False

    @functools.cached_property
    def outside_names(self) -> set[str]:
        """The attributes and built-ins that it mentions, such as `mean` in `x.mean()`."""
        return self._names.difference([name for _, name, _ in self._globals], _PASSES, _BY_VERSION)

    def digests(self) -> dict[str, str]:
        texts = {where: f"{where} {_describe(value)}" for where, value in self.parts.items()}
        return {where: hashlib.sha256(text.encode()).hexdigest()[:10] for where, text in texts.items()}

    @functools.cached_property
    def edited(self) -> str | None:
        """The name of a part that is not as it was tested."""
        return next((where for where, digest in self.digests().items() if digest not in _tested()), None)


def _is_skipped(owner: Any, name: str, skipped: tuple[type, ...]) -> bool:
    """Of an op, only its two passes are mathematics."""
    if not isinstance(owner, type):
        return False
    return issubclass(owner, skipped) or (issubclass(owner, torch.autograd.Function) and name not in _PASSES)


_known: dict[Any, Reach] = {}


def reach(root: Any, args: tuple[Any, ...] = (), skipped: tuple[type, ...] = ()) -> Reach:
    """The same object for as long as it is current."""
    key = root, frozenset(_classes_in(args)), skipped
    if key not in _known or not _known[key].is_current():
        _known[key] = Reach(*key)
    return _known[key]


def _classes_in(values: tuple[Any, ...]) -> Iterator[type]:
    """Options are tuples, which may hold others, or classes."""
    for value in values:
        if isinstance(value, tuple):
            yield type(value)
            yield from _classes_in(value)
        elif isinstance(value, type):
            yield value


@functools.cache
def names_in(code: CodeType) -> tuple[set[str], list[str]]:
    """Every name that the code mentions, and the globals among them."""
    every = set(code.co_names)
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            every, read = every | names_in(inner)[0], read + names_in(inner)[1]
    return every, list(dict.fromkeys(read))


def _home(value: Any) -> str:
    """A function's `__module__` may have been copied from one that it wraps."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "")
    return value.__name__ if isinstance(value, ModuleType) else value.__module__


def _name(value: Any) -> str:
    return _home(value) if isinstance(value, ModuleType) else f"{_home(value)}.{value.__name__}"


def _is_followed(value: Any) -> bool:
    """PyTorch, Python and our own core hold none of the mathematics, so they are known by name alone."""
    home = _home(value)
    return home.partition(".")[0] not in ("torch", *sys.stdlib_module_names) and "torch_backprop.core" not in home


def _describe(value: Any) -> str:
    if isinstance(value, FunctionType) and _is_followed(value):
        return f"{_syntax(value.__code__)} {value.__defaults__}"
    if isinstance(value, (FunctionType, type, ModuleType)):
        return _name(value)
    return repr(value) if isinstance(value, (int, float, str, tuple, dict, torch.dtype)) else type(value).__name__


@functools.cache
def _syntax(code: CodeType) -> Any:
    """The function's syntax tree, without comments, docstrings, annotations or formatting."""

    def dump(node: Any) -> Any:
        if isinstance(node, list):
            return [dump(each) for each in node if not (type(each) is ast.Expr and type(each.value) is ast.Constant)]
        if not isinstance(node, ast.AST):
            return node
        fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
        return type(node).__name__, [(name, dump(value)) for name, value in fields if value not in (None, [])]

    try:
        return dump(ast.parse(textwrap.dedent(inspect.getsource(code))).body)
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer statement
        return None


@functools.cache
def _tested() -> frozenset[str]:
    return frozenset(TESTED.read_text().split())
