"""The plan that follows another, when a matrix brings entries that the old one does not know.

A few contacts hardly spoil an order, so it is kept until it makes the factor dear. What else pays
depends on whether a plan or a factorization costs more. If the plan does, entries that have just
gone are kept too, since contacts tend to come back. If the factorization does, they would cost more
than they save, and the order is mended around the new entries.

These plans depend on a factor's history, and so are never put in the shape cache.
"""

from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.lower import Lower
from blocksolve.analysis.matching import Match, unite
from blocksolve.analysis.mending import Kept
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.symbolic import analyze_lower
from blocksolve.direct.plan import Plan, unpack_ordering

# A kept order may cost this many times the flops that it had when it was found.
DRIFT = 1.25
# Entries that have gone may be this share of those that are there.
STALE_SHARE = 0.25
# A plan takes about as long as this many flops, and this many more for each entry of the matrix.
PLAN_FLOPS, PLAN_FLOPS_PER_ENTRY = 2e7, 500


def grow_plan(plan: Plan, pattern: Pattern, match: Match) -> Plan:
    ordering, method, old = unpack_ordering(plan._ordering), plan._method, plan._symbolic
    is_searched = isinstance(ordering, str) and ordering != "natural"
    entries = len(match.lower.columns)
    triangles: list[tuple[Lower, Gather | None]] = [(match.lower, match.merge)]
    if plan.flops > PLAN_FLOPS + PLAN_FLOPS_PER_ENTRY * entries:
        kept = Kept(old.rows[old.order], old.parent_step)
    else:
        kept = Kept(old.perm)
        if (union := unite(match, STALE_SHARE * entries)) is not None:
            triangles.insert(0, union)

    for triangle in triangles:
        symbolic = analyze_lower(*triangle, ordering, method, kept if is_searched else None)
        grown = Plan(pattern, plan._ordering, method, symbolic, plan._fresh_flops)
        if grown.flops <= DRIFT * plan._fresh_flops:
            return grown
    if is_searched:
        symbolic = analyze_lower(match.lower, match.merge, ordering, method)
    return Plan(pattern, plan._ordering, method, symbolic)
