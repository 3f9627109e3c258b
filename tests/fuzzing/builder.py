"""Writing a program a line at a time. Each line runs on stock PyTorch at once, which tells its result's shape."""

import itertools
import math
import re
import warnings
from typing import NamedTuple

import torch

from tests.fuzzing import vocabulary


class Program(NamedTuple):
    setup: tuple[str, ...]  # makes the leaves and the layers
    forward: tuple[str, ...]
    outputs: tuple[str, ...]
    interface: str  # "convert", or "twins" for our functionals in a model that is not converted
    backward: str
    repeat: bool  # runs once on other data first, so that the recorded launches are used
    device: str = "cpu"

    def __repr__(self):
        parts = [f"        {line!r},\n" for line in self.setup], [f"        {line!r},\n" for line in self.forward]
        lists = "".join(f"    (\n{''.join(part)}    ),\n" for part in parts)
        return f"Program(\n{lists}    {', '.join(map(repr, self[2:]))},\n)"


class Ended(Exception):
    """Stock PyTorch refused the last line, so the program ends with it."""


def variables(line):
    return re.findall(r"\b[vw]\d+\b", line)


class Builder:
    """Each choice takes a byte of the tape, and zero is the simplest."""

    def __init__(self, tape):
        self.tape, self.names = itertools.chain(tape, itertools.repeat(0)), vocabulary.names("stock")
        self.interface = self.one_of("convert", "convert", "twins")
        self.setup, self.forward, self.values, self.prefix = [], [], [], ""

    def integer(self, low, high):
        return low + next(self.tape) % (high - low + 1)

    def one_of(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def chance(self, one_in):
        return self.integer(1, one_in) == one_in

    def seed(self):
        return len(self.setup) * 31 + len(self.forward)

    def __getitem__(self, name):
        return self.names[name]

    def prepare(self, expression):
        """A new name in the setup."""
        name = f"w{len(self.setup)}"
        self.setup.append(f"{name} = {expression}")
        exec(self.setup[-1], self.names)
        return name

    def do(self, statement):
        self.forward.append(statement)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(statement, self.names)
        except Exception as error:
            raise Ended from error

    def let(self, expression):
        """A new name in the forward pass."""
        name = f"v{len(self.forward)}"
        self.do(f"{self.prefix}{name} = {expression}")
        return name

    def data(self, shape, dtype, kind="normal", layout="plain", grad=True, scale=1):
        return self.prepare(f"data({self.seed()}, {tuple(shape)}, {dtype}, {kind!r}, {layout!r}, {grad}, {scale:.2g})")

    def integers(self, low, high, shape):
        return self.prepare(f"integers({self.seed()}, {low}, {high}, {tuple(shape)})")

    def dtype(self, x, mixes=False):
        """Usually that of `x`."""
        if self.chance(4 if mixes else 60):
            return self.one_of(torch.float32, torch.float64, torch.bfloat16)
        return torch.float32 if self.prefix and self[x].dtype is not torch.float64 and self.chance(2) else self[x].dtype

    def weight(self, x, *shape, kind="normal"):
        layout = self.one_of(*["plain"] * 5, "channels_last", "transposed")
        scale = 1 / math.sqrt(math.prod(shape[1:]))
        return self.data(shape, self.dtype(x), kind, layout, not self.chance(6), scale)

    def maybe(self, make, *args, **options):
        return "None" if self.chance(3) else make(*args, **options)

    def like(self, x, kind=None, mixes=False, grad=True):
        """An earlier value of the same shape, or new data."""
        earlier = [name for name in self.values if self[name].shape == self[x].shape]
        earlier = [name for name in earlier if mixes or self[name].dtype is self[x].dtype]
        if kind is None and earlier and not self.chance(3):
            return self.one_of(*earlier)
        layout = self.one_of("plain", "plain", "channels_last", "transposed")
        return self.data(self[x].shape, self.dtype(x, mixes), kind or "normal", layout, grad and not self.chance(3))

    def value(self):
        """Usually the latest."""
        return self.values[-1] if not self.chance(4) else self.one_of(*reversed(self.values))

    def writable(self):
        """A value that autograd will usually let the program write to."""
        x = self.values[-1]
        refused = self.interface == "twins" and re.search("entropy|kl_div", "".join(self.forward))  # see the manual
        if x.startswith("w") or self.chance(2) or refused:
            return self.let(self.one_of(self.routed("torch.add", x, 1), self.routed("torch.mul", x, 2), f"{x}.clone()"))
        return x

    def ranked(self, rank, x=None):
        """A value with this many dimensions."""
        x = x or self.value()
        shape = list(self[x].shape)
        if len(shape) == rank:
            return x
        while len(shape) > rank:
            at = self.integer(0, len(shape) - 2)
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
        while len(shape) < rank:
            size = max(shape, default=1)
            factor = next(each for each in range(math.isqrt(size), 0, -1) if size % each == 0)
            at = shape.index(size) if shape else 0
            shape[at : at + 1] = factor, size // factor
        return self.let(f"{x}.reshape({tuple(shape)})")

    def narrowed(self, x, dim, most):
        """Keeps the work, and the weights, small."""
        return x if self[x].shape[dim] <= most else self.let(f"{x}.narrow({dim}, 0, {most})")

    def spelled(self, number):
        """One of the ways to write this number."""
        whole = isinstance(number, int)
        kinds = (
            ("np.int64", "np.int32" if abs(number) < 2**31 else "np.int64") if whole else ("np.float32", "np.float64")
        )
        return f"{self.one_of(*kinds, 'torch.tensor')}({number!r})" if self.chance(5) else repr(number)

    def number(self, *choices):
        return self.spelled(self.one_of(*choices))

    def dim(self, x):
        rank = max(self[x].dim(), 1)
        return self.spelled(self.integer(-rank, rank - 1))

    def routed(self, function, *arguments):
        function = f"twin({function})" if self.interface == "twins" else function
        return f"{function}({', '.join(map(str, arguments))})"
