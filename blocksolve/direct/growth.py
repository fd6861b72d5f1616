"""The plan that follows another, when a matrix brings entries that the old one does not know.

A few contacts hardly spoil an order, so it is kept until it makes the factor dear. What else pays
depends on whether a plan or a factorization costs more. If the plan does, entries that have just
gone are kept too, since contacts tend to come back. If the factorization does, they would cost more
than they save, and the order is mended around the new entries.

These plans depend on a factor's history, and so are never put in the shape cache.
"""

from blocksolve.analysis.ordering.reuse import Kept
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.changes import Match, unite
from blocksolve.analysis.symbolic.analysis import Symbolic, analyze_lower
from blocksolve.direct.plan import Plan, Wear, unpack_ordering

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


def grow_plan(plan: Plan, pattern: Pattern, match: Match) -> Plan:
    ordering, method = unpack_ordering(plan._ordering), plan._method
    is_searched = isinstance(ordering, str) and ordering != "natural"
    triangle, entries = (match.lower, match.merge), len(match.lower.columns)
    is_large = plan.flops > PLAN_FLOPS + PLAN_FLOPS_PER_ENTRY * entries
    kept = _kept_order(plan._symbolic, mends=is_large) if is_searched else None
    fresh_flops, fresh_entries, excess = plan._wear
    has_thinned = entries < (1 - LOST_SHARE) * fresh_entries

    def plan_of(symbolic: Symbolic, wear: Wear | None = None) -> Plan:
        return Plan(pattern, plan._ordering, method, symbolic, wear)

    union = None if is_large or has_thinned else unite(match, STALE_SHARE * entries)
    if union is not None:
        symbolic = analyze_lower(union, ordering, method, kept)
        if symbolic.flops <= DRIFT * fresh_flops:
            return plan_of(symbolic, plan._wear)

    symbolic = analyze_lower(triangle, ordering, method, kept)
    flops = symbolic.flops
    excess += max(flops - fresh_flops, 0)
    search = PLAN_FLOPS + SEARCH_FLOPS_PER_PAIR * len(symbolic.nodes.lower.columns)
    is_worn = is_large and excess > search
    is_good = flops <= DRIFT * fresh_flops and not is_worn
    if is_searched and (has_thinned or not is_good):
        fresh = analyze_lower(triangle, ordering, method, thorough=is_worn)
        if fresh.flops < flops:
            return plan_of(fresh)
    if not is_good:  # yet there is none better, so it is judged from here on
        return plan_of(symbolic)
    return plan_of(symbolic, Wear(fresh_flops, entries if has_thinned else fresh_entries, excess))


def _kept_order(old: Symbolic, mends: bool) -> Kept:
    return Kept(old.rows[old.order], old.parent_step) if mends else Kept(old.perm)
