"""Explicit vectors for Numba, on LLVM's portable vector types.

LLVM does not vectorise our loops by itself. A `Vector` here behaves as a number, so a kernel over
many worlds reads like the kernel for one. Its width comes from a *lanes* argument: a tuple, whose
length Numba knows at compile time. LLVM splits a vector that is wider than a register.

Multiply-adds are fused only where `fms` and `fma` ask for it, so every lane rounds alike.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

Lanes = tuple[int, ...]
Vector = Any  # for annotations; Numba's type is `VectorType`
_INT32 = ir.IntType(32)


def lanes_of(count: int) -> Lanes:
    return (0,) * count


class VectorType(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype} x {width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _broadcast(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, width), None))


def shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    """For intrinsics: these of the lanes of `a` and then `b`."""
    return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(picks))(picks))


def join(builder: Any, pieces: list[Any]) -> Any:
    """For intrinsics: a power of two of vectors, end to end."""
    while len(pieces) > 1:
        picks = list(range(2 * pieces[0].type.count))
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(builder, a, b, picks) for a, b in pairs]
    return pieces[0]


def _call(builder: Any, name: str, *operands: Any) -> Any:
    vector = operands[0].type
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(vector, [vector] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, operands)


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """Type and lower an operation on vectors, in which a number stands for itself in each lane."""
    vector = next(operand for operand in operands if isinstance(operand, VectorType))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def widen(value: Any, kind: Any) -> Any:
            if kind == vector:
                return value
            return _broadcast(
                builder, context.cast(builder, value, kind, vector.dtype), vector.width
            )

        return emit(builder, *map(widen, values, signature.args))

    return vector(*operands), lower


def _define_operator(symbol: Any, instruction: str) -> None:
    def define(operands: Any) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), *operands)

    @infer_global(symbol)
    class Typing(AbstractTemplate):
        def generic(self, operands: Any, keywords: Any) -> Any:
            on_vectors = any(isinstance(operand, VectorType) for operand in operands)
            return define(operands)[0] if on_vectors else None

    @lower_builtin(symbol, VectorType, VectorType)
    @lower_builtin(symbol, VectorType, types.Number)
    @lower_builtin(symbol, types.Number, VectorType)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return define(signature.args)[1](context, builder, signature, values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fma(typing: Any, total: Any, a: Any, b: Any) -> Any:
    """total + a · b"""
    return _lanewise(lambda builder, t, x, y: _call(builder, "fmuladd", x, y, t), total, a, b)


@intrinsic
def fms(typing: Any, total: Any, a: Any, b: Any) -> Any:
    """total − a · b"""
    return _lanewise(
        lambda builder, t, x, y: _call(builder, "fmuladd", builder.fneg(x), y, t), total, a, b
    )


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return _lanewise(lambda builder, x: _call(builder, "sqrt", x), a)


@intrinsic
def absolute(typing: Any, a: Any) -> Any:
    return _lanewise(lambda builder, x: _call(builder, "fabs", x), a)


@intrinsic
def rint(typing: Any, a: Any) -> Any:
    """The nearest whole numbers, with ties to even."""
    return _lanewise(lambda builder, x: _call(builder, "rint", x), a)


@intrinsic
def at_least(typing: Any, a: Any, low: Any) -> Any:
    """The larger of the two, and `low` where `a` is NaN."""
    return _lanewise(lambda ops, x, y: ops.select(ops.fcmp_ordered(">", x, y), x, y), a, low)


@intrinsic
def at_most(typing: Any, a: Any, high: Any) -> Any:
    """The smaller of the two, and `high` where `a` is NaN."""
    return _lanewise(lambda ops, x, y: ops.select(ops.fcmp_ordered("<", x, y), x, y), a, high)


@intrinsic
def if_over(typing: Any, a: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `a` is over its limit, and `otherwise` in the rest."""

    def emit(builder: Any, x: Any, y: Any, first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, y), first, second)

    return _lanewise(emit, a, limit, then, otherwise)


@intrinsic
def unit_scale(typing: Any, a: Any) -> Any:
    """The power of two that brings a magnitude to [1, 2), or as near as a normal number can."""
    fraction = 52 if a.dtype.bitwidth == 64 else 23
    top = (1 << a.dtype.bitwidth - fraction - 1) - 2  # the exponent of the largest number

    def emit(builder: Any, x: Any) -> Any:
        bits = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.width)
        exponent = builder.and_(builder.bitcast(x, bits), bits(top + 1 << fraction))
        most = bits(top - 1 << fraction)
        exponent = builder.select(builder.icmp_signed("<", exponent, most), exponent, most)
        return builder.bitcast(builder.sub(bits(top << fraction), exponent), x.type)

    return _lanewise(emit, a)


@intrinsic
def peak(typing: Any, largest: Any, a: Any) -> Any:
    """The larger of `largest` and |a|, where NaN is the largest of all. Magnitudes rise as bits."""

    def emit(builder: Any, old: Any, new: Any) -> Any:
        bits = ir.VectorType(ir.IntType(largest.dtype.bitwidth), largest.width)
        x, y = builder.bitcast(old, bits), builder.bitcast(_call(builder, "fabs", new), bits)
        return builder.bitcast(builder.select(builder.icmp_signed(">", x, y), x, y), old.type)

    return _lanewise(emit, largest, a)


@intrinsic
def zero_like(typing: Any, a: Any) -> Any:
    return _lanewise(lambda builder, x: ir.Constant(x.type, None), a)


def _lane_bits(comparison: str, a: Any, *other: Any) -> Any:
    """Compare with the other vector, or else with zero."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = values[1] if other else ir.Constant(values[0].type, None)
        found = builder.fcmp_unordered(comparison, values[0], right)
        return builder.zext(builder.bitcast(found, ir.IntType(a.width)), ir.IntType(64))

    return types.int64(a, *other), lower


@intrinsic
def not_positive(typing: Any, a: Any) -> Any:
    """A bit for each lane that is zero, negative or NaN."""
    return _lane_bits("<=", a)


@intrinsic
def not_zero(typing: Any, a: Any) -> Any:
    """A bit for each lane that is anything but zero."""
    return _lane_bits("!=", a)


@intrinsic
def exceeds(typing: Any, a: Any, limit: Any) -> Any:
    """A bit for each lane that is over its limit, or NaN."""
    return _lane_bits(">", a, limit)


@intrinsic
def differ(typing: Any, a: Any, b: Any) -> Any:
    """Whether two vectors of integers do, in any lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.icmp_signed("!=", *values), ir.IntType(a.width))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(a, b), lower


@intrinsic
def keep(typing: Any, a: Any, first: Any, stop: Any) -> Any:
    """`a`, with zeros outside the lanes `first : stop`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Indices as wide as the elements give a mask that needs no further widening.
        integer = ir.IntType(a.dtype.bitwidth)
        lane = ir.Constant(ir.VectorType(integer, a.width), list(range(a.width)))
        low, high = (_broadcast(builder, builder.trunc(v, integer), a.width) for v in values[1:])
        inside = builder.and_(
            builder.icmp_signed(">=", lane, low), builder.icmp_signed("<", lane, high)
        )
        return builder.select(inside, values[0], ir.Constant(values[0].type, None))

    return a(a, types.int64, types.int64), lower


@intrinsic
def fold(typing: Any, a: Any) -> Any:
    """The sum of the lanes, by adding halves. Their number is a power of two."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, half = values[0], a.width // 2
        while half:
            parts = (shuffle(builder, vector, vector, list(range(k, k + half))) for k in (0, half))
            vector, half = builder.fadd(*parts), half // 2
        return builder.extract_element(vector, _INT32(0))

    return a.dtype(a), lower


@intrinsic
def splat(typing: Any, number: Any, lanes: Any) -> Any:
    """The number in every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(builder, values[0], len(lanes))

    return VectorType(number, len(lanes))(number, lanes), lower


@intrinsic
def repeat(typing: Any, a: Any, lanes: Any) -> Any:
    """The lanes of `a` over and over, until there are `len(lanes)`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return shuffle(builder, values[0], values[0], [k % a.width for k in range(len(lanes))])

    return VectorType(a.dtype, len(lanes))(a, lanes), lower


@intrinsic
def lane(typing: Any, a: Any, k: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return a.dtype(a, types.intp), lower
