"""Substitution with a small triangle, unrolled so that the unknowns stay in registers.

Each unknown waits for the one before it. Here that takes a multiply-add and a product; by way of
a vector's lanes it takes four times as long.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from blocksolve.backends.cpu.llvm.spans import number_address

TRIANGLE_ROWS = 8  # a divisor of every strip's height
_INT64 = ir.IntType(64)


@intrinsic
def substitute(
    typing: Any, b: Any, x: Any, L: Any, inverse: Any, count: Any, way: Any, down: Any, across: Any
) -> Any:
    """x[r] = (b[r] − Σ L[r · down + s · across] x[s]) · |inverse[r]|, over s < r < `count`.

    `count` is from 1 to `TRIANGLE_ROWS`. If `way` is −1, the three vectors are read backwards.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number, (rows, sign, row_stride, column_stride) = (
            context.get_value_type(x.dtype),
            values[4:],
        )
        fuse = builder.module.declare_intrinsic(
            "llvm.fmuladd", [number], ir.FunctionType(number, [number] * 3)
        )
        magnitude = builder.module.declare_intrinsic("llvm.fabs", [number])

        def address(argument: int, offset: Any) -> Any:
            return number_address(
                context, builder, signature.args[argument], values[argument], offset
            )

        end = builder.append_basic_block()
        solved: list[Any] = []
        for r in map(_INT64, range(TRIANGLE_ROWS)):
            at, row = builder.mul(r, sign), builder.mul(r, row_stride)
            total = builder.load(address(0, at))
            for s, known in enumerate(solved):
                entry = builder.load(
                    address(2, builder.add(row, builder.mul(_INT64(s), column_stride)))
                )
                total = builder.call(fuse, [builder.fneg(entry), known, total])
            solved.append(
                builder.fmul(total, builder.call(magnitude, [builder.load(address(3, at))]))
            )
            builder.store(solved[-1], address(1, at))
            following = builder.append_basic_block()
            builder.cbranch(builder.icmp_signed(">", rows, _INT64(len(solved))), following, end)
            builder.position_at_end(following)
        builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    return types.void(b, x, L, inverse, *[types.intp] * 4), lower
