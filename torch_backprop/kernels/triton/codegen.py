"""The kernel for a chain of pointwise formulas, of which one formula is the shortest.

It walks its result in the order of memory, eight elements to a row of its tile, so that a row of a mask is one byte.
"""

import functools
import hashlib
import linecache
import textwrap
from typing import Any

import torch
import triton.language as tl

from torch_backprop.core.variants import HALF, as_tuple
from torch_backprop.kernels.chains import Chain
from torch_backprop.kernels.triton import tracing
from torch_backprop.kernels.triton.launch import Kernel
from torch_backprop.kernels.triton.tracing import Value

BLOCK = 1024

# An operand is a tensor laid out like the result, any other tensor, a tensor of one value, a packed mask, each
# element's position, or one of Python's numbers.
FLAT, STRIDED, SINGLE, BITS, POSITIONS = "flat", "strided", "single", "bits", "positions"
FLOAT, INTEGER = "float", "integer"


def value_kind(kind: str, dtype: Any) -> str:
    if kind == BITS or dtype is torch.bool:
        return tracing.MASK
    return tracing.INTEGER if kind in (POSITIONS, INTEGER) or dtype is torch.int64 else tracing.FLOAT


def divisor_words(divisor: int) -> tuple[int, int, int]:
    """It, and the multiplier and shift that divide by it (Granlund and Montgomery, 1994). A GPU has no divider."""
    shift = (divisor - 1).bit_length()
    return divisor, signed(((1 << shift) - divisor << 32) // divisor + 1), shift


def signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _divide(number: str, by: str) -> str:
    unsigned, magic = f"tl.cast({number}, tl.uint32)", f"tl.cast({by}_magic, tl.uint32, bitcast=True)"
    return f"tl.cast((tl.umulhi({unsigned}, {magic}) + {unsigned}) >> tl.cast({by}_shift, tl.uint32), tl.int32)"


def _read(name: str, kind: str, dtype: Any, lines: list[str], masked: bool) -> Value:
    as_kind = value_kind(kind, dtype)
    guard, byte_guard = (", inside, 0", ", byte * 8 < count, 0") if masked else ("", "")
    expression = {
        FLAT: f"tl.load({name} + at{guard})",
        STRIDED: f"tl.load({name} + (outer * {name}_outer + middle * {name}_middle + inner * {name}_inner){guard})",
        SINGLE: f"tl.load({name})",
        BITS: f"tl.cast(tl.load({name} + byte{byte_guard}), tl.int32)[:, None] >> bit & 1",
        POSITIONS: "at",
        FLOAT: name,
        INTEGER: f"tl.cast({name}, tl.uint32, bitcast=True)",
    }[kind]
    return Value(
        lines, f"({expression}) != 0" if as_kind == tracing.MASK else f"tl.cast({expression}, {as_kind})", as_kind
    )


def _body(chain: Chain, masked: bool) -> tuple[list[str], list[Value]]:
    lines = ["inside = at < count"]
    values = [_read(f"x{slot}", kind, dtype, lines, masked) for slot, (kind, dtype) in enumerate(chain.operands)]
    results: list[Value] = []
    for step in chain.steps:
        results = list(as_tuple(tracing.trace(step.function, [values[place] for place in step.arguments])))
        for each in results:
            rounded = each.kind != tracing.MASK and step.dtype in HALF and step is not chain.steps[-1]
            narrow = f"tl.cast({each.name}, {str(step.dtype).replace('torch', 'tl')})"
            values.append(Value(lines, f"tl.cast({narrow}, tl.float32)", tracing.FLOAT) if rounded else each)
    for slot, each in enumerate(results):
        if each.kind == tracing.MASK:
            bits = f"tl.where({each.name}{' & inside' if masked else ''}, 1 << bit, tl.zeros_like(at))"
            guard = ", byte * 8 < (count + 15) // 16 * 16" if masked else ""
            lines.append(f"tl.store(y{slot} + byte, tl.cast(tl.sum({bits}, 1), tl.uint8){guard})")
        else:
            lines.append(f"tl.store(y{slot} + at, {each.name}{', inside' if masked else ''})")
    return lines, results


@functools.lru_cache(maxsize=1024)
def result_masks(chain: Chain) -> tuple[bool, ...]:
    """Which of the last step's results are masks."""
    return tuple(each.kind == tracing.MASK for each in _body(chain, False)[1])


def source_of(chain: Chain) -> tuple[str, str]:
    """Its name, and its source. The parameters are the results, the operands, the count, and then any strides."""
    kinds = [kind for kind, _ in chain.operands]
    types = {FLOAT: ": float", INTEGER: ": int"}
    names = [f"y{slot}" for slot in range(len(result_masks(chain)))]
    names += [f"x{slot}{types.get(kind, '')}" for slot, kind in enumerate(kinds) if kind != POSITIONS]
    numbers = ["count"]
    lines = [
        f"byte = tl.program_id(0) * {BLOCK // 8} + tl.arange(0, {BLOCK // 8})",
        "bit = tl.arange(0, 8)[None, :]",
        "at = byte[:, None] * 8 + bit",
    ]
    if STRIDED in kinds:
        numbers += [f"{size}{word}" for size in ("width", "height") for word in ("", "_magic", "_shift")]
        strided = [slot for slot, kind in enumerate(kinds) if kind == STRIDED]
        numbers += [f"x{slot}_{loop}" for slot in strided for loop in ("outer", "middle", "inner")]
        lines += [f"row = {_divide('at', 'width')}", f"outer = {_divide('row', 'height')}"]
        lines += ["inner = at - row * width", "middle = row - outer * height"]
    # Only loads without a mask can be as wide as the hardware allows, whatever the count.
    for head, masked in ((f"if (tl.program_id(0) + 1) * {BLOCK} <= count:", False), ("else:", True)):
        lines += [head, *[f"    {line}" for line in _body(chain, masked)[0]]]
    name = "_".join(filter(str.isidentifier, dict.fromkeys(step.function.__name__ for step in chain.steps))) or "edited"
    parameters = ", ".join([*names, *[f"{number}: int" for number in numbers]])
    return name, f"def {name}({parameters}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


@functools.cache
def kernel_for(chain: Chain) -> Kernel:
    name, source = source_of(chain)
    file = f"<torch_backprop {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # where Triton will look for the source
    namespace = {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), namespace)
    streamed = [f"x{slot}" for slot, (kind, _) in enumerate(chain.operands) if kind == FLAT]
    return Kernel(namespace[name], [*streamed, *[f"y{slot}" for slot in range(len(result_masks(chain)))]])
