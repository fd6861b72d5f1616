"""How the kernels of assembly read their sources, and blocks that lie scattered."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch
from blocksolve.backends.cpu.llvm.vectors import VectorType
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.protocols.assembly import Source

BLOCKS_AHEAD = 24  # how far blocks are prefetched: about the latency of memory
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def flat(source: Source) -> Source:
    return Source(as_input(source.values), source.stride)


@inline
def prefetch_target(targets: Indices, k: int, area: int, values: Span) -> None:
    """Both ends of the block that is due some time after `targets[k]`."""
    first = numbers(targets, 0)[min(k + BLOCKS_AHEAD, len(targets) - 1)] * area
    prefetch(values, first)
    prefetch(values, first + area - 1)


@intrinsic
def read_block(typing: Any, rows: Any, down: Any, lanes: Any) -> Any:
    """The vectors `rows[0]`, `rows[down]` and so on, joined until there are `len(lanes)` lanes."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        load = context.get_function(operator.getitem, rows.item(rows, types.intp))
        block = ir.Constant(context.get_value_type(signature.return_type), None)
        for r in range(len(lanes) // rows.width):
            row = load(builder, (values[0], builder.mul(values[1], _INT64(r))))
            for c in range(rows.width):
                number = builder.extract_element(row, _INT32(c))
                block = builder.insert_element(block, number, _INT32(r * rows.width + c))
        return block

    return VectorType(rows.dtype, len(lanes))(rows, types.intp, lanes), lower
