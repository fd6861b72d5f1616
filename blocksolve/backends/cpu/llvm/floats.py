"""Conversions between number types, and powers of two made and read through their bits."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from blocksolve.backends.cpu.llvm.vectors import VectorType


@intrinsic
def convert(typing: Any, a: Any, like: Any) -> Any:
    """The lanes, signed integers or floats, in the float type of the number `like`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.get_value_type(signature.return_type)
        if a.dtype == like:
            return values[0]
        if isinstance(a.dtype, types.Integer):
            return builder.sitofp(values[0], result)
        resize = builder.fpext if like.bitwidth > a.dtype.bitwidth else builder.fptrunc
        return resize(values[0], result)

    return VectorType(like, a.width)(a, like), lower


@intrinsic
def to_integers(typing: Any, a: Any, span: Any) -> Any:
    """Lanes that hold whole numbers, in the type of a span of int8 or int16, which they fit."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = builder.fptosi(values[0], ir.VectorType(ir.IntType(32), a.width))
        return builder.trunc(wide, context.get_value_type(signature.return_type))

    return VectorType(span.dtype, a.width)(a, span), lower


def _exponent_fields(builder: Any, vector: Any) -> Any:
    bits = ir.VectorType(ir.IntType(64), vector.type.count)
    return builder.and_(builder.bitcast(vector, bits), bits([2047 << 52] * bits.count))


@intrinsic
def leading_powers(typing: Any, a: Any) -> Any:
    """The greatest power of two in each float64 lane's magnitude; 0 if that is subnormal."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(_exponent_fields(builder, values[0]), values[0].type)

    return a(a), lower


@intrinsic
def inverse_powers(typing: Any, a: Any) -> Any:
    """1 over each float64 lane, which is a power of two, with no division. 0 gives 2^1023."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = _exponent_fields(builder, values[0])
        inverted = builder.sub(fields.type([2046 << 52] * a.width), fields)
        return builder.bitcast(inverted, values[0].type)

    return a(a), lower


@intrinsic
def multiply_add(typing: Any, total: Any, a: Any, b: Any) -> Any:
    """`fma` for single numbers, in the type of `total`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = values[0].type
        function = builder.module.declare_intrinsic(
            "llvm.fmuladd", [kind], ir.FunctionType(kind, [kind] * 3)
        )
        return builder.call(function, [*values[1:], values[0]])

    return total(total, total, total), lower


@intrinsic
def powers_of_two(typing: Any, exponents: Any, like: Any) -> Any:
    """2 to each integer lane, from -126 to 127, in the float type of the number `like`."""
    bias, mantissa = (127, 23) if like.bitwidth == 32 else (1023, 52)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.VectorType(ir.IntType(like.bitwidth), exponents.width)
        biased = builder.add(builder.sext(values[0], bits), bits([bias] * bits.count))
        shifted = builder.shl(biased, bits([mantissa] * bits.count))
        return builder.bitcast(shifted, context.get_value_type(signature.return_type))

    return VectorType(like, exponents.width)(exponents, like), lower


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Any:
    """2 to an integer from -1022 to 1023, as a float64."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = values[0].type
        return builder.bitcast(
            builder.shl(builder.add(values[0], bits(1023)), bits(52)), ir.DoubleType()
        )

    return types.float64(types.int64), lower


@intrinsic
def exponent_of(typing: Any, magnitude: Any) -> Any:
    """⌊log₂⌋ of a number's magnitude: -1023 for zero, and 1024 for infinity and NaN."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(64)
        field = builder.and_(builder.lshr(builder.bitcast(values[0], bits), bits(52)), bits(2047))
        return builder.sub(field, bits(1023))

    return types.int64(types.float64), lower
