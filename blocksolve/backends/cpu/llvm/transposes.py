"""Vectors whose lanes come from different places in memory, and go back to them."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from blocksolve.backends.cpu.llvm.spans import Window, checked_address, open_window
from blocksolve.backends.cpu.llvm.vectors import VectorType, join, shuffle

RUN = 4  # the adjacent numbers of each lane that `read_run` and `write_run` move
PIECE_BITS = 128  # every processor shuffles cheaply within this much of a register
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def lane_starts(typing: Any, cells: Any, stride: Any, lanes: Any) -> Any:
    """A span's first `len(lanes)` integers times `stride`, as a tuple, which stays in registers."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        load = context.get_function(operator.getitem, types.intp(cells, types.intp))
        starts = [load(builder, (values[0], _INT64(k))) for k in range(len(lanes))]
        scaled = [builder.mul(start, values[1]) for start in starts]
        return context.make_tuple(builder, signature.return_type, scaled)

    return types.UniTuple(types.intp, len(lanes))(cells, types.intp, lanes), lower


@intrinsic
def read_lanes(typing: Any, source: Any, starts: Any, offset: Any) -> Any:
    """The vector whose lane k is `source[starts[k] + offset]`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.Constant(context.get_value_type(signature.return_type), None)
        for k, address in enumerate(_addresses(context, builder, source, values, source.dtype)):
            vector = builder.insert_element(vector, builder.load(address), _INT32(k))
        return vector

    return VectorType(source.dtype, len(starts))(source, starts, types.intp), lower


@intrinsic
def write_lanes(typing: Any, target: Any, starts: Any, offset: Any, vector: Any) -> Any:
    """Store lane k at `target[starts[k] + offset]`. Of lanes with one start, the first stands."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = _addresses(context, builder, target, values, target.dtype)
        for k in reversed(range(len(starts))):
            builder.store(builder.extract_element(values[3], _INT32(k)), addresses[k])
        return context.get_dummy_value()

    return types.void(target, starts, types.intp, vector), lower


@intrinsic
def read_run(typing: Any, source: Any, starts: Any, offset: Any) -> Any:
    """`read_lanes` at `RUN` offsets in a row, with a fraction of the loads."""
    piece = _piece(source, starts)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, size = [], piece.width
        for first in range(0, RUN, size):
            addresses = _addresses(context, builder, source, values, piece, first)
            pieces = [builder.load(at, align=piece.dtype.bitwidth // 8) for at in addresses]
            vectors += _transpose(builder, [join(builder, pieces[i::size]) for i in range(size)])
        return context.make_tuple(builder, signature.return_type, vectors)

    result = types.UniTuple(VectorType(source.dtype, len(starts)), RUN)
    return result(source, starts, types.intp), lower


@intrinsic
def write_run(typing: Any, target: Any, starts: Any, offset: Any, run: Any) -> Any:
    """`write_lanes` for a tuple of `RUN` vectors, at that many offsets in a row."""
    piece = _piece(target, starts)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, size = cgutils.unpack_tuple(builder, values[3]), piece.width
        for first in range(0, RUN, size):
            addresses = _addresses(context, builder, target, values, piece, first)
            rows = _transpose(builder, vectors[first : first + size])
            for k in reversed(range(len(starts))):
                row, begin = rows[k % size], k - k % size
                own = shuffle(builder, row, row, list(range(begin, begin + size)))
                builder.store(own, addresses[k], align=piece.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(target, starts, types.intp, run), lower


def _piece(span: Any, starts: Any) -> VectorType:
    return VectorType(span.dtype, min(PIECE_BITS // span.dtype.bitwidth, len(starts)))


def _addresses(
    context: Any, builder: Any, span: Any, values: Any, item: Any, skip: int = 0
) -> list[Any]:
    """Where each lane's item is. `values` begins with the span, the starts and the offset."""
    data, low, high = open_window(context, builder, span, values[0])
    windows = [
        Window(builder.gep(data, [start]), builder.sub(low, start), builder.sub(high, start))
        for start in cgutils.unpack_tuple(builder, values[1])
    ]
    offset = builder.add(values[2], _INT64(skip))
    return [checked_address(context, builder, window, offset, item) for window in windows]


def _transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the squares that lie side by side in these rows, by interleaving their halves."""
    size, width, half = len(rows), rows[0].type.count, len(rows) // 2
    low = [k - k % size + k % size // 2 + k % 2 * width for k in range(width)]
    high = [pick + half for pick in low]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [shuffle(builder, a, b, picks) for a, b in pairs for picks in (low, high)]
    return rows
