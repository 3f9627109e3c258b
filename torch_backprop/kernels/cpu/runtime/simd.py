"""Vectors for Numba: 16 lanes of floats, unsigned integers or booleans, with Python's operators.

LLVM splits a vector over as many registers as the host needs: one with AVX-512, two with AVX2, four with NEON.
"""

import operator
import uuid
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

import numba
import numpy
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

F = TypeVar("F", bound=Callable[..., Any])

if TYPE_CHECKING:
    Array = Any
    Vector = Any
else:
    Array = Vector = object

LANES = 16
ZERO: Any = numpy.float32(0)  # a bare 0.0 would make its expression float64
ONE: Any = numpy.float32(1)
BFLOAT16 = types.uint16  # Numba has no such type, and no kernel needs unsigned 16-bit arrays
TARGET = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = TARGET[2].split(",")
AVX512 = "+avx512f" in _FEATURES

_INDEX, _INT, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_SUFFIXES = {"float": "f32", "double": "f64"}


OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}


def renamed(function: Any, suffix: str, names: dict[str, Any] | None = None) -> Any:
    """A copy with another name, after which Numba names its symbol and its cache file."""
    namespace = function.__globals__ if names is None else function.__globals__ | names
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    copy.__qualname__ = f"{function.__name__}_{suffix}"
    return copy


def device_function(function: F, inline: bool = False) -> F:
    """Compile a function that only kernels call. It cannot allocate, which spares it all reference counting."""
    # Numba adds a counter to the name. Closures share a name, and cached kernels come from other processes with other
    # counts, so the linker could take one function for another.
    return register_jitable(forceinline=inline, **OPTIONS)(renamed(function, uuid.uuid4().hex[:12]))


def inlined(function: F) -> F:
    return device_function(function, inline=True)


class VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


FLOATS, INTS, MASK = VectorType(types.float32), VectorType(types.uint32), VectorType(types.boolean)
_LLVM = {
    FLOATS: ir.VectorType(_FLOAT, LANES),
    INTS: ir.VectorType(_INT, LANES),
    MASK: ir.VectorType(ir.IntType(1), LANES),
}


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, _LLVM[kind])


# ---- Building blocks for code generation


def index(value: int) -> Any:
    return ir.Constant(_INDEX, value)


def lane_numbers(lanes: Any) -> Any:
    return ir.Constant(_LLVM[INTS], list(lanes))


def broadcast(builder: Any, scalar: Any) -> Any:
    late_word = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(
        builder.insert_element(late_word, scalar, _INT(0)), late_word, lane_numbers([0] * LANES)
    )


def _mangled(vector_type: Any) -> str:
    return f"v{LANES}{_SUFFIXES.get(str(vector_type.element), vector_type.element)}"


def call_llvm(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


def address(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: Any) -> Any:
    """A pointer to `count` elements of an array, at most a vector's worth, checked when NUMBA_BOUNDSCHECK is set."""
    array = context.make_array(kind)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        count = builder.select(builder.icmp_signed("<", count, index(LANES)), count, index(LANES))
        before = builder.icmp_signed("<", at, index(0))
        beyond = builder.icmp_signed(">", builder.add(at, count), array.nitems)
        outside = builder.and_(builder.or_(before, beyond), builder.icmp_signed(">", count, index(0)))
        with cgutils.if_unlikely(builder, outside):
            context.call_conv.return_user_exc(builder, IndexError, ("vector access is out of bounds",))
    return builder.gep(array.data, [at])


def lanes_below(builder: Any, count: Any) -> Any:
    count = builder.select(builder.icmp_signed("<", count, index(LANES)), count, index(LANES))
    return builder.icmp_signed("<", lane_numbers(range(LANES)), broadcast(builder, builder.trunc(count, _INT)))


def _whole_or_masked(builder: Any, count: Any, whole: Callable[[], Any], masked: Callable[[], Any]) -> None:
    """Even with AVX-512, masked accesses stream from memory at half the speed of whole ones."""
    with builder.if_else(builder.icmp_signed(">=", count, index(LANES)), likely=True) as (if_whole, if_masked):
        with if_whole:
            whole()
        with if_masked:
            masked()


def load_lanes(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: Any) -> Any:
    """The first `count` lanes from memory, in the array's element type, and zeros after them."""
    vector_type = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    pointer = builder.bitcast(address(context, builder, kind, array, at, count), vector_type.as_pointer())
    args = [pointer, _INT(1), lanes_below(builder, count), ir.Constant(vector_type, None)]
    result = cgutils.alloca_once(builder, vector_type)
    _whole_or_masked(
        builder,
        count,
        lambda: builder.store(builder.load(pointer, align=1), result),
        lambda: builder.store(call_llvm(builder, f"masked.load.{_mangled(vector_type)}.p0", vector_type, args), result),
    )
    return builder.load(result)


def store_lanes(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: Any, vector: Any) -> None:
    pointer = builder.bitcast(address(context, builder, kind, array, at, count), vector.type.as_pointer())
    args = [vector, pointer, _INT(1), lanes_below(builder, count)]
    _whole_or_masked(
        builder,
        count,
        lambda: builder.store(vector, pointer, align=1),
        lambda: (
            call_llvm(builder, f"masked.store.{_mangled(vector.type)}.p0", ir.VoidType(), args)
            if AVX512
            else _store_in_pieces(builder, vector, pointer, count)
        ),
    )


def _store_in_pieces(builder: Any, vector: Any, pointer: Any, count: Any) -> None:
    """Eight lanes, four, two and one, as `count` has them. AMD's masked stores are microcoded, and ARM has none."""
    with builder.if_then(builder.icmp_signed(">", count, index(0))):
        pointer = builder.bitcast(pointer, vector.type.element.as_pointer())
        for size in (8, 4, 2, 1):
            lanes = [ir.Constant(ir.VectorType(_INT, size), list(range(at, at + size))) for at in (0, size)]
            low, high = (builder.shuffle_vector(vector, vector, each) for each in lanes)
            taken = builder.and_(count, index(size))
            is_taken = builder.icmp_signed("!=", taken, index(0))
            with builder.if_then(is_taken):
                builder.store(low, builder.bitcast(pointer, low.type.as_pointer()), align=1)
            vector, pointer = builder.select(is_taken, high, low), builder.gep(pointer, [taken])


def _constant(value: int) -> Any:
    return lane_numbers([value] * LANES)


def _bfloat16_bits(builder: Any, vector: Any) -> Any:
    """Rounds to nearest, and ties to even."""
    bits = builder.bitcast(vector, _LLVM[INTS])
    odd = builder.and_(builder.lshr(bits, _constant(16)), _constant(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _constant(0x7FFF)), odd), _constant(16))
    return builder.select(builder.fcmp_unordered("uno", vector, vector), _constant(0x7FC0), rounded)


def load_floats(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: Any) -> Any:
    vector = load_lanes(context, builder, kind, array, at, count)
    if kind.dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(vector, _LLVM[INTS]), _constant(16)), _LLVM[FLOATS])
    return vector if kind.dtype == types.float32 else builder.uitofp(vector, _LLVM[FLOATS])


def store_floats(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: Any, vector: Any) -> None:
    if kind.dtype != types.float32:
        vector = _bfloat16_bits(builder, vector) if kind.dtype == BFLOAT16 else builder.fptosi(vector, _LLVM[INTS])
        if kind.dtype.bitwidth < 32:
            vector = builder.trunc(vector, ir.VectorType(context.get_data_type(kind.dtype), LANES))
    store_lanes(context, builder, kind, array, at, count, vector)


def _load_float(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    value = builder.load(address(context, builder, kind, array, at, index(1)))
    if kind.dtype == BFLOAT16:
        value = builder.bitcast(builder.shl(builder.zext(value, _INT), _INT(16)), _FLOAT)
    return value


def load_repeated(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    """One float32 or bfloat16 element, in every lane."""
    return broadcast(builder, _load_float(context, builder, kind, array, at))


def prefetch(builder: Any, address: Any) -> None:
    """Ask for a line to be brought into the level 2 cache. A wrong address is harmless."""
    pointer = builder.inttoptr(address, _INT.as_pointer())
    call_llvm(builder, "prefetch.p0", ir.VoidType(), [pointer, _INT(0), _INT(2), _INT(1)])


def each_of(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """A tuple's items, or the one value, as (value, type) pairs."""
    if isinstance(kind, types.BaseTuple):
        return list(zip(cgutils.unpack_tuple(builder, value, len(kind)), kind, strict=True))
    return [(value, kind)]


def _across_lanes(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for half in (8, 4, 2, 1):
        vector = combine(
            vector, builder.shuffle_vector(vector, vector, lane_numbers(lane ^ half for lane in range(LANES)))
        )
    return builder.extract_element(vector, _INT(0))


def sum_of_lanes(builder: Any, vector: Any) -> Any:
    return _across_lanes(builder, vector, builder.fadd if vector.type.element == _FLOAT else builder.add)


def converted(context: Any, builder: Any, value: Any, kind: Any, target: VectorType) -> Any:
    """A number or a vector as a vector of the target type. Masks count as zeros and ones."""
    if not isinstance(kind, VectorType):
        return broadcast(builder, context.cast(builder, value, kind, target.element))
    if kind == target:
        return value
    return (builder.uitofp if target == FLOATS else builder.zext)(value, _LLVM[target])


def common_type(*kinds: Any) -> VectorType:
    if any(kind == FLOATS or isinstance(kind, types.Float) for kind in kinds):
        return FLOATS
    return MASK if all(kind in (MASK, types.boolean) for kind in kinds) else INTS


# ---- Operators


def _define_operator(function: Any, on_floats: str | None, on_ints: str | None, comparison: str | None = None) -> None:
    def operand_type(left: Any, right: Any) -> VectorType:
        kind = common_type(left, right)
        arithmetic_on_masks = kind == MASK and on_floats is not None
        return FLOATS if on_ints is None or arithmetic_on_masks else kind

    @type_callable(function)
    def infer(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            operands = all(isinstance(kind, (VectorType, types.Number, types.Boolean)) for kind in (left, right))
            if operands and (isinstance(left, VectorType) or isinstance(right, VectorType)):
                kind = operand_type(left, right)
                return None if kind == FLOATS and on_floats is None else MASK if comparison else kind
            return None

        return result

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = operand_type(*signature.args)
        left, right = (converted(context, builder, *pair, kind) for pair in zip(args, signature.args, strict=True))
        emit = getattr(builder, str(on_floats if kind == FLOATS else on_ints))
        if comparison:
            return emit(comparison, left, right)
        return emit(left, right, flags=("contract",)) if kind == FLOATS else emit(left, right)

    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, VectorType, scalar)(generate)
        lower_builtin(function, scalar, VectorType)(generate)
    lower_builtin(function, VectorType, VectorType)(generate)


for _names, _on_floats, _on_ints in (
    ("add iadd", "fadd", "add"),
    ("sub isub", "fsub", "sub"),
    ("mul imul", "fmul", "mul"),
    ("truediv", "fdiv", None),
    ("and_ iand", None, "and_"),
    ("or_ ior", None, "or_"),
    ("xor", None, "xor"),
    ("lshift", None, "shl"),
    ("rshift", None, "lshr"),
):
    for _name in _names.split():
        _define_operator(getattr(operator, _name), _on_floats, _on_ints)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(
        getattr(operator, _name), "fcmp_unordered" if _name == "ne" else "fcmp_ordered", "icmp_unsigned", _symbol
    )


def _define_unary(function: Any, accepted: tuple[VectorType, ...], emit: Callable[[Any, Any], Any]) -> None:
    type_callable(function)(lambda context: lambda kind: kind if kind in accepted else None)
    lower_builtin(function, VectorType)(lambda context, builder, signature, args: emit(builder, args[0]))


_define_unary(operator.neg, (FLOATS,), lambda builder, vector: builder.fneg(vector))
_define_unary(operator.invert, (MASK, INTS), lambda builder, vector: builder.not_(vector))


# ---- Functions that kernels call


@intrinsic
def load(typer: Any, array: Any, at: Any, count: Any) -> Any:
    """`count` floats from `array[at:]`, at most 16, with zeros after them."""
    return FLOATS(array, types.intp, types.intp), lambda context, builder, _, args: load_floats(
        context, builder, array, *args
    )


@intrinsic
def load_one(typer: Any, array: Any, at: Any) -> Any:
    """`array[at]` as a float32, also where the array is bfloat16."""
    return types.float32(array, types.intp), lambda context, builder, _, args: _load_float(
        context, builder, array, *args
    )


@intrinsic
def store_one(typer: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        number = args[2]
        if array.dtype == BFLOAT16:
            bits = builder.extract_element(_bfloat16_bits(builder, broadcast(builder, number)), _INT(0))
            number = builder.trunc(bits, context.get_data_type(BFLOAT16))
        builder.store(number, address(context, builder, array, args[0], args[1], index(1)))

    return types.void(array, types.intp, types.float32), generate


@intrinsic
def store(typer: Any, array: Any, at: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes to `array[at:]`. A number stands for 16 copies of itself."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store_floats(
            context, builder, array, args[0], args[1], args[2], converted(context, builder, args[3], vector, FLOATS)
        )

    return types.void(array, types.intp, types.intp, vector), generate


@intrinsic
def store_integers(typer: Any, array: Any, at: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store_lanes(context, builder, array, args[0], args[1], index(LANES), args[2])

    return types.void(array, types.intp, INTS), generate


@intrinsic
def fetch_ahead(typer: Any, array: Any, at: Any) -> Any:
    """Start bringing `array[at]` into the cache. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        prefetch(builder, builder.ptrtoint(builder.gep(data, [args[1]]), _INDEX))

    return types.void(array, types.intp), generate


@intrinsic
def address_of(typer: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(builder.gep(data, [args[1]]), _INDEX)

    return types.intp(array, types.intp), generate


@intrinsic
def splat(typer: Any, value: Any) -> Any:
    return FLOATS(value), lambda context, builder, _, args: converted(context, builder, args[0], value, FLOATS)


@intrinsic
def as_bfloat16(typer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = _bfloat16_bits(builder, converted(context, builder, args[0], value, FLOATS))
        return builder.bitcast(builder.shl(bits, _constant(16)), _LLVM[FLOATS])

    return FLOATS(value), generate


@intrinsic
def count_from(typer: Any, start: Any) -> Any:
    """The integers start, start + 1, ..., start + 15."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(converted(context, builder, args[0], start, INTS), lane_numbers(range(LANES)))

    return INTS(start), generate


@intrinsic
def first_lanes(typer: Any, count: Any) -> Any:
    return MASK(types.intp), lambda context, builder, _, args: lanes_below(builder, args[0])


@intrinsic
def where(typer: Any, mask: Any, chosen: Any, other: Any) -> Any:
    if not isinstance(chosen, VectorType) and not isinstance(other, VectorType):
        kind = FLOATS
    else:
        kind = common_type(chosen, other)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        triples = zip(args, signature.args, (MASK, kind, kind), strict=True)
        return builder.select(*(converted(context, builder, *triple) for triple in triples))

    return kind(mask, chosen, other), generate


@intrinsic
def mask_bits(typer: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""
    return types.uint16(MASK), lambda context, builder, _, args: builder.bitcast(args[0], ir.IntType(LANES))


@intrinsic
def lowest_bit(typer: Any, bits: Any) -> Any:
    return types.intp(types.intp), lambda context, builder, _, args: builder.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def reinterpreted(typer: Any, vector: Any) -> Any:
    """The bits of floats as integers, or the other way round."""
    kind = INTS if vector == FLOATS else FLOATS
    return kind(vector), lambda context, builder, _, args: builder.bitcast(args[0], _LLVM[kind])


@intrinsic
def even_lanes(typer: Any, low: Any, high: Any) -> Any:
    """Every other one of 32 floats."""
    lanes = lane_numbers(range(0, 2 * LANES, 2))
    return FLOATS(FLOATS, FLOATS), lambda context, builder, _, args: builder.shuffle_vector(*args, lanes)


@intrinsic
def spread_lanes(typer: Any, vector: Any) -> Any:
    """The adjoint of `even_lanes`: two vectors, with a zero after each float."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [LANES if lane % 2 else lane // 2 for lane in range(2 * LANES)]
        zeros = ir.Constant(_LLVM[FLOATS], None)
        halves = [builder.shuffle_vector(args[0], zeros, lane_numbers(lanes[at : at + LANES])) for at in (0, LANES)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(FLOATS, 2)(FLOATS), generate


@intrinsic
def lane_sum(typer: Any, vector: Any) -> Any:
    return vector.element(vector), lambda context, builder, _, args: sum_of_lanes(builder, args[0])


@intrinsic
def lane_max(typer: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _across_lanes(builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return types.float32(FLOATS), generate


def llvm_function(name: str) -> Any:
    """One of LLVM's elementwise functions of floats, such as "sqrt"."""

    @intrinsic
    def function(typer: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = converted(context, builder, args[0], value, FLOATS)
            return call_llvm(builder, f"{name}.{_mangled(vector.type)}", vector.type, [vector])

        return FLOATS(value), generate

    return function


# As if it were stored and loaded again: no multiplication before this is fused with an addition after it.
as_float32 = llvm_function("arithmetic.fence")


@intrinsic
def clamped(typer: Any, vector: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN. Written so that each bound is one instruction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, low, high = (converted(context, builder, *pair, FLOATS) for pair in zip(args, signature.args, strict=True))
        x = builder.select(builder.fcmp_ordered(">", low, x), low, x)
        return builder.select(builder.fcmp_ordered("<", high, x), high, x)

    return FLOATS(vector, low, high), generate


def load_each(vectors: int) -> Any:
    """A function that loads a tuple of this many vectors, `step` apart."""

    @intrinsic
    def load_tuple(typer: Any, array: Any, at: Any, step: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            starts = [builder.add(args[1], builder.mul(args[2], index(place))) for place in range(vectors)]
            loaded = [load_floats(context, builder, array, args[0], start, args[3]) for start in starts]
            return context.make_tuple(builder, signature.return_type, loaded)

        return types.UniTuple(FLOATS, vectors)(array, *[types.intp] * 3), generate

    return load_tuple


@intrinsic
def store_each(typer: Any, array: Any, at: Any, step: Any, count: Any, vectors: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for place, pair in enumerate(each_of(builder, vectors, args[4])):
            start = builder.add(args[1], builder.mul(args[2], index(place)))
            store_floats(context, builder, array, args[0], start, args[3], converted(context, builder, *pair, FLOATS))

    return types.void(array, *[types.intp] * 3, vectors), generate


def _transposer(whole: bool) -> Any:
    @intrinsic
    def transpose(typer: Any, source: Any, target: Any, reading: Any, writing: Any) -> Any:
        """`reading` and `writing` are each (start, step, rows, lanes)."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def place(slot: int, line: int) -> tuple[Any, ...]:
                start, step, lines, lanes = cgutils.unpack_tuple(builder, args[slot + 2])
                count = builder.select(builder.icmp_signed("<", index(line), lines), lanes, index(0))
                at = builder.add(start, builder.mul(step, index(line)))
                return context, builder, signature.args[slot], args[slot], at, index(LANES) if whole else count

            vectors = [load_floats(*place(0, row)) for row in range(LANES)]
            for size in (1, 2, 4, 8):  # swap the off-diagonal blocks of each size
                low = lane_numbers(lane - size + LANES if lane & size else lane for lane in range(LANES))
                high = lane_numbers(lane + LANES if lane & size else lane + size for lane in range(LANES))
                for row in (row for row in range(LANES) if not row & size):
                    pair = vectors[row], vectors[row + size]
                    vectors[row], vectors[row + size] = (builder.shuffle_vector(*pair, lanes) for lanes in (low, high))
            for column, vector in enumerate(vectors):
                where = place(1, column)
                with builder.if_then(builder.icmp_signed(">", where[-1], index(0))):
                    store_floats(*(*where, vector))

        return types.void(source, target, *[types.UniTuple(types.intp, 4)] * 2), generate

    return transpose


_transpose_whole, _transpose_part = _transposer(whole=True), _transposer(whole=False)


@inlined
def copy_transposed(
    source: Array,
    at: int,
    step: int,
    read: tuple[int, int],
    written: tuple[int, int],
    target: Array,
    to: int,
    to_step: int,
) -> None:
    """Transpose up to 16 x 16 elements. `read` and `written` are each (rows, lanes). What is not read is zero."""
    unused = written[0] <= read[1] and at + (LANES - 1) * step + LANES <= len(source)  # whole loads are faster
    reading, writing = (at, step, read[0], LANES if unused else read[1]), (to, to_step, written[0], written[1])
    if min(read[0], read[1], written[0], written[1]) >= LANES:
        _transpose_whole(source, target, reading, writing)
    else:
        _transpose_part(source, target, reading, writing)


@inlined
def fill(array: Array, value: float) -> None:
    for at in range(len(array)):
        array[at] = value
