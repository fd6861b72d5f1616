"""A square block as one vector, row after row. `size` is a lanes argument as long as a row.

LLVM takes a vector apart at each branch, unless its width is a power of two. So what lives through
a loop is padded to one. Registers that would hold nothing but padding cost nothing.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from blocksolve.backends.cpu.llvm.vectors import Lanes, VectorType, lanes_of, shuffle


def padded_lanes(count: int) -> Lanes:
    return lanes_of(_power_above(count))


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _pick(builder: Any, vector: Any, picks: Iterable[int], width: int) -> Any:
    """These lanes of the vector, and then zeros up to `width`."""
    lanes = [*picks, *[vector.type.count] * width][:width]
    return shuffle(builder, vector, ir.Constant(vector.type, None), lanes)


def _rearrangement(a: Any, picks: Iterable[int], width: int, *others: Any) -> Any:
    lanes = list(picks)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _pick(builder, values[0], lanes, width)

    return VectorType(a.dtype, width)(a, *others), lower


@intrinsic
def padded(typing: Any, a: Any) -> Any:
    """The lanes, and then zeros up to a power of two."""
    return _rearrangement(a, range(a.width), _power_above(a.width))


@intrinsic
def trimmed(typing: Any, a: Any, lanes: Any) -> Any:
    """The first `len(lanes)` lanes."""
    return _rearrangement(a, range(len(lanes)), len(lanes), lanes)


@intrinsic
def transposed(typing: Any, block: Any, size: Any) -> Any:
    n = len(size)
    return _rearrangement(block, (k % n * n + k // n for k in range(n * n)), block.width, size)


@intrinsic
def by_row(typing: Any, a: Any, size: Any) -> Any:
    """The padded block that has lane r of `a` all along its row r."""
    n = len(size)
    return _rearrangement(a, (k // n for k in range(n * n)), _power_above(n * n), size)


@intrinsic
def by_column(typing: Any, a: Any, size: Any) -> Any:
    """The padded block that has lane c of `a` all down its column c."""
    n = len(size)
    return _rearrangement(a, (k % n for k in range(n * n)), _power_above(n * n), size)


@intrinsic
def row_peaks(typing: Any, block: Any, size: Any) -> Any:
    """Each row's largest entry, or 0 if that is larger, padded. A NaN is passed over."""
    n, width = len(size), _power_above(len(size))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        peaks = ir.Constant(context.get_value_type(signature.return_type), None)
        for c in range(n):
            column = _pick(builder, values[0], range(c, n * n, n), width)
            peaks = builder.select(builder.fcmp_ordered(">", column, peaks), column, peaks)
        return peaks

    return VectorType(block.dtype, width)(block, size), lower
