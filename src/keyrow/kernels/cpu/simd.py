"""Explicit vectors for Numba, with the usual operators.

LLVM lowers a vector of any length to the host's registers (AVX-512, AVX2, NEON). A `Span` names a
few neighbouring columns; `tiled` cuts a row into spans, so one compiled kernel serves every width
and still keeps its sums in registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from keyrow.kernels.cpu.compiler import inline
from keyrow.kernels.cpu.pointers import CACHE_LINE, I32, I64, call_llvm, emit_prefetch


class Vector(types.Type):
    """`lanes` numbers of one dtype."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class Span(types.Type):
    """`lanes` columns, from a first one that is known only at run time."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Span({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


@register_model(Span)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, span: Span) -> None:
        super().__init__(manager, span, I64)


@intrinsic(prefer_literal=True)
def span_at(_: Any, column: Any, lanes: Any) -> Any:
    """The span of a constant number of `lanes` that starts at `column`."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    return Span(lanes.literal_value)(types.int64, lanes), lambda _, __, ___, args: args[0]


def tiled(*tiles: int) -> Callable[[Callable[..., None]], Any]:
    """Turn `body(span, *arguments)` into `run(width, *arguments)`, which covers a row.

    The widest tile is used while it fits, then the next. The last must be 1.
    """

    def decorate(body: Callable[..., None]) -> Any:
        lanes_of = [Span(lanes) for lanes in tiles]
        compiled = inline(body)

        @intrinsic
        def run(typing: Any, width: Any, *arguments: Any) -> Any:
            callee = typing.resolve_value_type(compiled)
            calls = [typing.resolve_function_type(callee, (s, *arguments), {}) for s in lanes_of]

            def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
                values = cgutils.unpack_tuple(builder, args[1])
                column = I64(0)
                for lanes, call in zip(tiles, calls, strict=True):
                    left = builder.urem(builder.sub(args[0], column), I64(lanes))
                    stop = builder.sub(args[0], left)
                    with cgutils.for_range_slice(builder, column, stop, I64(lanes)) as (first, _):
                        context.get_function(callee, call)(builder, [first, *values])
                    column = stop

            return types.void(types.int64, types.StarArgTuple.from_types(arguments)), emit

        return run

    return decorate


def _vector_address(context: Any, builder: Any, vector: Vector, pointer: Any, column: Any) -> Any:
    first = builder.gep(pointer, [column])
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


def splat(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """A value as a vector; a scalar goes to every lane."""
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, vector.dtype), I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, vector.lanes), None))


def _suffix(vector: Vector) -> str:
    return f"v{vector.lanes}f{vector.dtype.bitwidth}"


@intrinsic
def load(_: Any, row: Any, span: Any) -> Any:
    """The span's columns of a row."""
    vector = Vector(row.dtype, span.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_vector_address(context, builder, vector, *args), align=1)

    return vector(row, span), emit


@intrinsic
def store(_: Any, row: Any, span: Any, value: Any) -> Any:
    """Write a vector, or one scalar, to the span's columns of a row."""
    vector = Vector(row.dtype, span.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _vector_address(context, builder, vector, args[0], args[1])
        builder.store(splat(context, builder, args[2], value, vector), address, align=1)

    return types.void(row, span, value), emit


@intrinsic
def store_past_caches(_: Any, row: Any, span: Any, vector: Any) -> Any:
    """`store`, without first reading the lines that it fills. The row must start a cache line.

    Other threads are sure to see it only after an atomic operation, such as ends every piece.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _vector_address(context, builder, vector, args[0], args[1])
        fills_lines = span.lanes * row.dtype.bitwidth % (8 * CACHE_LINE) == 0
        stored = builder.store(args[2], address, align=CACHE_LINE if fills_lines else 1)
        if fills_lines:
            stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(row, span, vector), emit


@intrinsic
def filled(_: Any, row: Any, span: Any, value: Any) -> Any:
    """A vector like `load(row, span)` with `value` in every lane. The row is not read."""
    vector = Vector(row.dtype, span.lanes)
    return vector(row, span, value), lambda c, b, _, args: splat(c, b, args[2], value, vector)


def _prefetcher(straddling: bool) -> Any:
    @intrinsic
    def prefetch(_: Any, row: Any, span: Any) -> Any:
        lanes = {*range(0, span.lanes, CACHE_LINE * 8 // row.dtype.bitwidth)}

        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            first = builder.gep(args[0], [args[1]])
            for lane in sorted(lanes | {span.lanes - 1} if straddling else lanes):
                emit_prefetch(builder, builder.gep(first, [I64(lane)]))

        return types.void(row, span), emit

    return prefetch


# prefetch_span(row, span) prefetches the span's columns, with the line into which they may
# straddle. prefetch_tile leaves that line to the next span.
prefetch_span, prefetch_tile = _prefetcher(straddling=True), _prefetcher(straddling=False)


def _lanewise(emit_operation: Callable[..., Any], arity: int) -> Any:
    """An intrinsic over float vectors, in which a scalar stands for itself in every lane."""

    def typer(*kinds: Any) -> Any:
        vector = next(kind for kind in kinds if isinstance(kind, Vector))

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            pairs = zip(args, kinds, strict=True)
            operands = [splat(context, builder, arg, kind, vector) for arg, kind in pairs]
            return emit_operation(builder, vector, *operands)

        return vector(*kinds), emit

    by_arity = {
        1: lambda _, a: typer(a),
        2: lambda _, a, b: typer(a, b),
        3: lambda _, a, b, c: typer(a, b, c),
        4: lambda _, a, b, c, d: typer(a, b, c, d),
    }
    return intrinsic(by_arity[arity])


def _llvm_function(name: str, arity: int) -> Any:
    def emit(builder: Any, vector: Vector, *operands: Any) -> Any:
        return call_llvm(builder, f"llvm.{name}.{_suffix(vector)}", operands[0].type, *operands)

    return _lanewise(emit, arity)


def _emit_if_beats(builder: Any, _: Vector, new: Any, best: Any, then: Any, otherwise: Any) -> Any:
    beats = builder.and_(
        builder.fcmp_unordered(">", new, best), builder.fcmp_ordered("ord", best, best)
    )
    return builder.select(beats, then, otherwise)


def _emit_if_above(builder: Any, _: Vector, value: Any, bar: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, bar), then, otherwise)


def _emit_decay(builder: Any, vector: Vector, x: Any) -> Any:
    kind, suffix = x.type, _suffix(vector)
    if vector.dtype.bitwidth == 64:
        return call_llvm(builder, f"llvm.exp.{suffix}", kind, x)

    def every(value: float, of: Any = kind) -> Any:
        return of([value] * vector.lanes)

    def fused(*operands: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.{suffix}", kind, *operands)

    # LLVM would call libm for each lane. Here x = n·ln 2 + r, and e**r is a short Taylor series.
    # Adding 1.5·2**23 rounds to a whole n, and leaves it in the low bits.
    rounder, integers = every(1.5 * 2**23 + 127), ir.VectorType(I32, vector.lanes)
    shifted = fused(x, every(1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    r = fused(n, every(0.693359375 - math.log(2)), fused(n, every(-0.693359375), x))
    series = every(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fused(series, r, every(1 / math.factorial(power)))
    scale = builder.shl(builder.bitcast(shifted, integers), every(23, integers))
    result = builder.fmul(series, builder.bitcast(scale, kind))
    return builder.select(builder.fcmp_ordered("<", x, every(-87.5)), every(0), result)


# decay(x) is e**x for x ≤ 1, within 2 units in the last place; float32 gives 0 for denormals.
decay = _lanewise(_emit_decay, 1)
sqrt = _llvm_function("sqrt", 1)
# multiply_add(a, b, c) is a * b + c, fused where the CPU can.
multiply_add = _llvm_function("fmuladd", 3)
# if_beats(new, best, then, otherwise) picks `then` where `new` is a new maximum. NaN beats all.
if_beats = _lanewise(_emit_if_beats, 4)
# if_above(value, bar, then, otherwise) is much cheaper, and picks `otherwise` for any NaN.
if_above = _lanewise(_emit_if_above, 4)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, added as a fixed tree."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value, lanes = args[0], vector.lanes
        while lanes > 1:
            lanes //= 2
            picks = [ir.VectorType(I32, lanes)(list(range(n, n + lanes))) for n in (0, lanes)]
            value = builder.fadd(*(builder.shuffle_vector(value, value, pick) for pick in picks))
        return builder.extract_element(value, I32(0))

    return vector.dtype(vector), emit


@intrinsic
def equal_lanes(_: Any, vector: Any, value: Any) -> Any:
    """A bit for each lane of an integer vector, set where it equals `value`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        equal = builder.icmp_signed("==", args[0], splat(context, builder, args[1], value, vector))
        return builder.zext(builder.bitcast(equal, ir.IntType(vector.lanes)), I64)

    return types.int64(vector, value), emit


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def _(_: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            return next((kind for kind in (left, right) if isinstance(kind, Vector)), None)

        return typer

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        operands = [splat(context, builder, *pair, signature.return_type) for pair in pairs]
        return getattr(builder, instruction)(*operands)

    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *kinds)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
