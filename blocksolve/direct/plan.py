"""What a plan holds: the analysis of a pattern, and how it follows a pattern that gains entries.

A few contacts hardly spoil an order, so it is kept until it makes the factor dear. What else pays
depends on whether a plan or a factorization costs more. If the plan does, entries that have just
gone are kept too, since contacts tend to come back. If the factorization does, they would cost more
than they save, and the order is repaired around the new entries. Each repair starts from the order
as it was found, and that is found for the entries that last. So a contact that has gone leaves no
trace in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast, overload

import numpy as np

from blocksolve._version import Stamp
from blocksolve.analysis.indexing import Indices, inverse, is_identity, segment_sums, table_bytes
from blocksolve.analysis.ordering.reuse import Kept, keep_with_tree
from blocksolve.analysis.ordering.search import ORDERINGS, has_metis
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.changes import Match, intersect, match_pattern, unite
from blocksolve.analysis.storage.lower import Lower, renumber
from blocksolve.analysis.symbolic.analysis import Symbolic, analyze_lower, analyze_pattern
from blocksolve.backends.memo import Memo
from blocksolve.matrix.input.indices import check_choice, pack_permutation

METHODS = ("auto", "dense", "sparse")
BLOCK_KINDS = ("diagonal", "dense", "sparse")

# A kept order may cost this many times the flops that it had when it was found.
DRIFT = 1.25
# A few far contacts can shape an order, so once this share of its entries has gone, a new one may
# be much cheaper.
LOST_SHARE = 0.002
# Entries that have gone may be this share of those that are there.
STALE_SHARE = 0.25
# A plan takes about as long as this many flops, and this many more for each entry of the matrix.
PLAN_FLOPS, PLAN_FLOPS_PER_ENTRY = 2e7, 500
# A thorough search for an order takes as long as this many for each pair of coupled nodes. It is
# made when the drift of the kept order has cost that much in all.
SEARCH_FLOPS_PER_PAIR = 30_000
# A first thorough search saves about this share of the flops, once the factor has this many for
# each of its entries. To go without it therefore counts as a drift.
THOROUGH_GAIN, GAINFUL_FLOPS_PER_ENTRY = 0.2, 200


class Request(NamedTuple):
    """All that an analysis depends on, and so the key of the shape cache."""

    pattern: Pattern
    ordering: str | bytes  # a name, or a permutation's int32
    method: str

    def unpack_ordering(self) -> str | Indices:
        if isinstance(self.ordering, str):
            return self.ordering
        return np.frombuffer(self.ordering, np.int32).copy()


def check_request(pattern: Pattern, ordering: Any, method: Any) -> Request:
    if pattern.shape[0] != pattern.shape[1]:
        raise ValueError(f"only a square matrix can be factored, not one of shape {pattern.shape}")
    check_choice("method", method, METHODS)
    if not isinstance(ordering, str):
        ordering = pack_permutation(ordering, pattern.shape[0])
    elif check_choice("ordering", ordering, ORDERINGS) == "metis" and not has_metis():
        raise ImportError("ordering='metis' needs pymetis; install it, or use ordering='amd'")
    return Request(pattern, ordering, method)


class Drift(NamedTuple):
    """What has become of an order while patterns changed."""

    fresh_flops: int  # its cost, with any repair, at the last search
    fresh_entries: int  # those of the triangle at that time
    excess: int = 0  # the flops beyond the fresh ones, summed since the last thorough search
    found: Kept | None = None  # the order before any repair, unless it is the plan's own
    is_thorough: bool = False  # whether a thorough search has been made


class PlanData:
    """The inside of a public `Plan`. It never changes, holds no values, and is shared freely."""

    __slots__ = ("_bytes", "drift", "flops", "memo", "nnz", "pattern", "request", "symbolic")

    def __init__(self, request: Request, symbolic: Symbolic, drift: Drift | None = None) -> None:
        self.request, self.pattern, self.symbolic = request, request.pattern, symbolic
        self.nnz, self.flops = int(symbolic.counts.sum(dtype=np.int64)), symbolic.flops
        self.drift = drift or Drift(self.flops, len(symbolic.lower.columns))
        self.memo = Memo()  # the tables of numeric factorizations, built when one is first made
        tables = table_bytes((symbolic, self.drift.found))
        self._bytes = self.pattern.nbytes + tables - symbolic.triangle.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (Stamp(), self.request, self.symbolic, self.drift)

    @property
    def nbytes(self) -> int:
        return self._bytes + self.symbolic.triangle.nbytes + self.memo.nbytes

    @property
    def block_count(self) -> int:
        return len(self.symbolic.kernel)

    @property
    def slots(self) -> int:
        """The number of values that its tables index."""
        merge = self.symbolic.merge
        return self.pattern.nnz if merge is None else len(merge.start) - 1

    def diagonal_slots(self) -> Indices:
        """By the caller's row."""
        lower = self.symbolic.lower
        return lower.slots[lower.start[1:] - 1][inverse(self.symbolic.rows)]

    def compare(self, pattern: Pattern) -> Match:
        lower, rows = self.symbolic.lower, self.symbolic.rows
        natural = is_identity(rows)
        known = lower if natural else self.memo.get(Match, lambda: renumber(lower, inverse(rows)))
        return match_pattern(known, pattern)


def _restore(stamp: object, *parts: Any) -> PlanData:
    return PlanData(*parts)


def make_plan(request: Request) -> PlanData:
    symbolic = analyze_pattern(request.pattern, request.unpack_ordering(), request.method)
    return PlanData(request, symbolic)


def grow_plan(plan: PlanData, pattern: Pattern, match: Match) -> PlanData:
    """The plan for a pattern with new entries. It depends on history, so it is never cached."""
    request = plan.request._replace(pattern=pattern)
    is_large = plan.flops > PLAN_FLOPS + PLAN_FLOPS_PER_ENTRY * len(match.lower.columns)
    if not isinstance(request.ordering, str) or request.ordering == "natural":
        return _keep_order(plan, request, match, None, unites=not is_large)
    if is_large:
        return _repair_order(plan, request, match)
    return _keep_order(plan, request, match, Kept(inverse(plan.symbolic.perm)), unites=True)


def _keep_order(
    plan: PlanData, request: Request, match: Match, kept: Kept | None, unites: bool
) -> PlanData:
    """With no `kept` order, the request fixes one. If it `unites`, lost entries may stay."""
    ordering, method = request.unpack_ordering(), request.method
    triangle, entries = (match.lower, match.merge), len(match.lower.columns)
    fresh_flops, fresh_entries = plan.drift[:2]
    has_thinned = entries < (1 - LOST_SHARE) * fresh_entries

    union = unite(match, STALE_SHARE * entries) if unites and not has_thinned else None
    if union is not None:
        symbolic = analyze_lower(union, ordering, method, kept)
        if symbolic.flops <= DRIFT * fresh_flops:
            return PlanData(request, symbolic, Drift(fresh_flops, fresh_entries))

    symbolic = analyze_lower(triangle, ordering, method, kept)
    flops = symbolic.flops
    is_good = flops <= DRIFT * fresh_flops
    if kept is not None and (has_thinned or not is_good):
        fresh = analyze_lower(triangle, ordering, method)
        if fresh.flops < flops:
            return PlanData(request, fresh)
    if not is_good:  # yet there is none better, so it is judged from here on
        return PlanData(request, symbolic)
    drift = Drift(fresh_flops, entries if has_thinned else fresh_entries)
    return PlanData(request, symbolic, drift)


def _repair_order(plan: PlanData, request: Request, match: Match) -> PlanData:
    drift, entries = plan.drift, len(match.lower.columns)
    found = drift.found or _with_tree(plan.symbolic)
    triangle = match.lower, match.merge
    symbolic = analyze_lower(triangle, request.unpack_ordering(), request.method, found)

    flops = symbolic.flops
    excess = drift.excess + max(flops - drift.fresh_flops, 0)
    may_gain = request.ordering == "auto" and plan.flops >= GAINFUL_FLOPS_PER_ENTRY * plan.nnz
    if may_gain and not drift.is_thorough:
        excess += int(THOROUGH_GAIN * flops)
    search_pays = excess > PLAN_FLOPS + SEARCH_FLOPS_PER_PAIR * len(symbolic.nodes.lower.columns)
    has_thinned = entries < (1 - LOST_SHARE) * drift.fresh_entries
    drift = drift._replace(excess=excess, found=found)
    if search_pays or has_thinned or flops > DRIFT * drift.fresh_flops:
        lasting = intersect(match)
        if plan.drift.found is not None and len(lasting.columns) == len(match.known.columns):
            lasting = match.lower  # the last contacts have all stayed, and so may these
        return _search(request, match, lasting, symbolic, drift, thorough=search_pays)
    return PlanData(request, symbolic, drift)


def _search(
    request: Request, match: Match, lasting: Lower, best: Symbolic, drift: Drift, thorough: bool
) -> PlanData:
    """A plan in an order for the `lasting` entries, unless `best`, in the old one, is cheaper."""
    analyze = partial(analyze_lower, ordering=request.unpack_ordering(), method=request.method)
    triangle, entries = (match.lower, match.merge), len(match.lower.columns)
    fresh = analyze((lasting, match.merge), thorough=thorough)
    found = _with_tree(fresh)
    repaired = fresh if lasting is match.lower else analyze(triangle, kept=found)
    if repaired.flops < best.flops:
        best, drift = repaired, drift._replace(found=found)
    drift = drift._replace(fresh_flops=best.flops, fresh_entries=entries)
    if thorough:
        drift = drift._replace(excess=0, is_thorough=True)
    if best.flops <= DRIFT * fresh.flops:
        return PlanData(request, best, drift)
    # The new entries weigh so much that an order of their own may be cheaper. It would not suit
    # the next ones, so later repairs start from it only if it is far cheaper.
    whole = analyze(triangle)
    if best.flops > DRIFT * whole.flops:
        return PlanData(request, whole)
    return PlanData(request, whole if whole.flops < best.flops else best, drift)


def _with_tree(symbolic: Symbolic) -> Kept:
    return keep_with_tree(symbolic.rows[symbolic.order], symbolic.parent_step)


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
        return Block(BLOCK_KINDS[_kinds(len(rows), self._symbolic.dense[chosen])], len(rows), rows)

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
        table.append([BLOCK_KINDS[kind], *(f"{int(figure):,}" for figure in figures)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    )


def _kinds(size: Any, dense: Any) -> Any:
    """Places in BLOCK_KINDS."""
    return np.where(size == 1, 0, np.where(dense, 1, 2))
