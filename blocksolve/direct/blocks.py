"""A plan's blocks, as its user sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast, overload

import numpy as np

from blocksolve.analysis.indexing import Indices, segment_sums
from blocksolve.analysis.symbolic.analysis import Symbolic

KINDS = ("diagonal", "dense", "sparse")


@dataclass(frozen=True, eq=False)
class Block:
    """A connected component of the pattern.

    Attributes
    ----------
    kind : {"diagonal", "dense", "sparse"}
        How it is factored.
    size : int
        The number of its rows.
    rows : ndarray
        Its rows, rising.
    """

    kind: str
    size: int
    rows: Indices

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Block) and self.kind == other.kind
        return same_kind and np.array_equal(self.rows, cast(Block, other).rows)

    def __hash__(self) -> int:
        return hash((self.kind, self.rows.tobytes()))


class Blocks(Sequence[Block]):
    """The blocks in the order of their first rows. Each is made when asked for."""

    def __init__(self, symbolic: Symbolic) -> None:
        self._symbolic = symbolic

    def __len__(self) -> int:
        return len(self._symbolic.dense)

    @overload
    def __getitem__(self, index: int) -> Block: ...
    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...
    def __getitem__(self, index: int | slice) -> Block | list[Block]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[block] for block in chosen]
        start = self._symbolic.block_start
        rows = np.sort(self._symbolic.rows[start[chosen] : start[chosen + 1]])
        return Block(KINDS[_kinds(len(rows), self._symbolic.dense[chosen])], len(rows), rows)

    def __repr__(self) -> str:
        return f"<{len(self)} blocks>"


def summary_table(symbolic: Symbolic) -> str:
    """A line for each kind of block that is present."""
    size, counts = np.diff(symbolic.block_start), symbolic.counts.astype(np.float64)
    kinds = _kinds(size, symbolic.dense)
    nnz, flops = (segment_sums(terms, symbolic.block_start) for terms in (counts, counts**2))
    table = [["kind", "blocks", "rows", "largest", "entries", "flops"]]
    for kind in np.unique(kinds):
        of = kinds == kind
        figures = of.sum(), size[of].sum(), size[of].max(), nnz[of].sum(), flops[of].sum()
        table.append([KINDS[kind], *(f"{int(figure):,}" for figure in figures)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    )


def _kinds(size: Any, dense: Any) -> Any:
    """Places in KINDS."""
    return np.where(size == 1, 0, np.where(dense, 1, 2))
