"""Note the formulas as they stand as those that the kernels implement: python -m tests.kernels.write_tested

Run it after changing a formula and its kernel, and then run the tests, which compare the two.
"""

import sys

from torch_backprop import kernels
from torch_backprop.conversion import sizes
from torch_backprop.core import formula, routing
from torch_backprop.kernels import edits, stand_ins
from torch_backprop.memory import backward

MATHEMATICS = ("torch_backprop.layers", "torch_backprop.losses", "torch_backprop.memory.packing")


def formulas():
    for device in kernels.BACK_ENDS:
        kernels.load(device)
    found = [each for each in formula.declared if each.__module__.startswith(MATHEMATICS)]
    return sorted(found, key=lambda each: (each.__module__, each.__name__))


def text():
    modules = [module for name, module in sys.modules.items() if name.startswith(MATHEMATICS)]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    options = [each for each in classes if issubclass(each, tuple)]
    reaches = [edits.Reach(each, options) for each in formulas() if each.own_implementations]
    reaches += [reach for op in stand_ins.ROOTS for reach in stand_ins.reaches_of(op)]
    reaches += [sizes.reach_of(twin) for twin in routing.OPS]
    reaches += [edits.Reach(op, options) for op in backward.FUSING]
    digests = sorted({digest for reach in reaches for digest in reach.digests().values()})
    return "".join(" ".join(digests[start : start + 10]) + "\n" for start in range(0, len(digests), 10))


if __name__ == "__main__":
    edits.TESTED.write_text(text())
