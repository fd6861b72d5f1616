"""The plan: what is known of a factor from the pattern alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from blocksolve._version import Stamp
from blocksolve.analysis.indexing import Indices, inverse, is_identity, table_bytes
from blocksolve.analysis.ordering.search import ORDERINGS, has_metis
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.changes import Match, match_pattern
from blocksolve.analysis.storage.lower import renumber
from blocksolve.analysis.symbolic.analysis import Symbolic, analyze_pattern
from blocksolve.backends.memo import Memo
from blocksolve.direct import cache
from blocksolve.direct.blocks import Block, Blocks, summary_table
from blocksolve.direct.options import check_options
from blocksolve.matrix.input.indices import check_choice, pack_permutation
from blocksolve.matrix.input.sources import Source, if_unsorted
from blocksolve.matrix.reading import read_like

if TYPE_CHECKING:
    from blocksolve.direct.factor import Factor

METHODS = ("auto", "dense", "sparse")


def find_plan(pattern: Pattern, ordering: Any, method: Any) -> "Plan":
    """Check the options of an analysis, and take its plan from the cache or make it."""
    if pattern.shape[0] != pattern.shape[1]:
        raise ValueError(f"only a square matrix can be factored, not one of shape {pattern.shape}")
    check_choice("method", method, METHODS)
    if not isinstance(ordering, str):
        ordering = pack_permutation(ordering, pattern.shape[0])
    elif check_choice("ordering", ordering, ORDERINGS) == "metis" and not has_metis():
        raise ImportError("ordering='metis' needs pymetis; install it, or use ordering='amd'")
    return _cached_plan(pattern, ordering, method)


def unpack_ordering(ordering: str | bytes) -> str | Indices:
    return np.frombuffer(ordering, np.int32).copy() if isinstance(ordering, bytes) else ordering


def _cached_plan(pattern: Pattern, ordering: str | bytes, method: str) -> "Plan":
    def analyze() -> Plan:
        symbolic = analyze_pattern(pattern, unpack_ordering(ordering), method)
        return Plan(pattern, ordering, method, symbolic)

    return cache.lookup((pattern, ordering, method), analyze)


class Wear(NamedTuple):
    """What has become of an order while patterns changed."""

    fresh_flops: int  # its cost when it was found
    fresh_entries: int  # those of the triangle that it was found for
    excess: int  # the flops beyond the fresh ones, summed over the plans that have kept it


class Plan:
    """The blocks of a pattern, the order of their elimination and its cost. Made by `analyze`.

    A plan never changes, holds no values, and may be shared by any number of factors and threads.
    """

    __slots__ = (
        "_bytes",
        "_flops",
        "_memo",
        "_method",
        "_nnz",
        "_ordering",
        "_pattern",
        "_source",
        "_symbolic",
        "_wear",
    )

    def __init__(
        self,
        pattern: Pattern,
        ordering: str | bytes,
        method: str,
        symbolic: Symbolic,
        wear: Wear | None = None,
    ) -> None:
        self._pattern, self._ordering, self._method = pattern, ordering, method
        self._symbolic = symbolic
        self._nnz = int(symbolic.counts.sum(dtype=np.int64))
        self._flops = symbolic.flops
        self._wear = wear or Wear(self._flops, len(symbolic.lower.columns), 0)
        self._bytes = pattern.nbytes + table_bytes(symbolic) - symbolic.triangle.nbytes
        self._memo = Memo()  # the tables of numeric factorizations, built when one is first made
        self._source: Source | None = None  # whose order a bare array of values follows

    @property
    def blocks(self) -> Sequence[Block]:
        """The connected components, by their first rows. Each has `kind`, `size` and `rows`."""
        return Blocks(self._symbolic)

    @property
    def block_of_row(self) -> Indices:
        """Each row's place in `blocks`."""
        return _read_only(self._symbolic.block_of_row)

    @property
    def perm(self) -> Indices:
        """The elimination order: `A[perm][:, perm]` is what is factored."""
        return _read_only(self._symbolic.perm)

    @property
    def nnz(self) -> int:
        """The lower factor's structural entries, with the diagonal and without padding."""
        return self._nnz

    @property
    def flops(self) -> int:
        """The cost of factoring one world: the sum of the squares of the column counts."""
        return self._flops

    def factor(
        self,
        A: Any,
        *,
        assume_a: str = "pos",
        device: str | None = None,
        errors: str = "raise",
        pivot_floor: float | None = None,
        refine: int = 10,
    ) -> "Factor":
        """Factor a matrix of this pattern.

        Parameters
        ----------
        A : matrix or array
            A bare array is values, in the stored order of the matrix that was analysed, with or
            without a batch axis. A matrix of another pattern is analysed with this plan's options.
        assume_a, device, errors, pivot_floor, refine
            As for `blocksolve.factor`.

        Returns
        -------
        Factor
        """
        from blocksolve.direct.factor import Factor  # it builds on this module

        stored = read_like(A, self._pattern, self._pattern.uplo, self._source)
        options = check_options(stored, assume_a, device, errors, pivot_floor, refine)
        return Factor(self._for(stored.pattern), stored, options._replace(uplo=self._pattern.uplo))

    def __str__(self) -> str:
        return f"{repr(self)[1:-1]}\n{summary_table(self._symbolic)}"

    def __repr__(self) -> str:
        ordering = self._ordering if isinstance(self._ordering, str) else "given"
        size = f"{self._pattern.shape[0]:,} rows, {self.nnz:,} factor entries"
        return f"<Plan for {size}, ordering {ordering}>"

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._pattern, self._ordering, self._method, self._symbolic, self._wear
        return _restore, (Stamp(), *parts)

    @property
    def _nbytes(self) -> int:
        return self._bytes + self._symbolic.triangle.nbytes + self._memo.nbytes

    @property
    def _slots(self) -> int:
        """The number of values that its tables index."""
        merge = self._symbolic.merge
        return self._pattern.nnz if merge is None else len(merge.start) - 1

    def _match(self, pattern: Pattern) -> Match:
        lower, rows = self._symbolic.lower, self._symbolic.rows
        natural = is_identity(rows)
        known = lower if natural else self._memo.get(Match, lambda: renumber(lower, inverse(rows)))
        return match_pattern(known, pattern)

    def _following(self, source: Source | None) -> "Plan":
        """This plan, or for a matrix that SciPy may yet sort, one on its tables that notices."""
        if if_unsorted(source) is None:
            return self
        plan = Plan(self._pattern, self._ordering, self._method, self._symbolic, self._wear)
        plan._memo, plan._source = self._memo, source
        return plan

    def _for(self, pattern: Pattern) -> "Plan":
        if pattern is self._pattern or pattern == self._pattern:
            return self
        return _cached_plan(pattern, self._ordering, self._method)


def _read_only(indices: Indices) -> Indices:
    return np.frombuffer(indices.data.toreadonly(), indices.dtype)


def _restore(stamp: object, *parts: Any) -> Plan:
    return Plan(*parts)
