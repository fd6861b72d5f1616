"""The plan that follows another, when a matrix brings entries that the old one does not know.

Finding an order is most of the cost of an analysis, and a few contacts hardly spoil one. So the
order is kept, and so are entries that have just gone, since contacts tend to come back. Both are
given up when they make the factor dear. These plans depend on a factor's history, and so are never
put in the shape cache.
"""

from blocksolve.analysis.matching import Match, unite
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.symbolic import analyze_lower
from blocksolve.direct.plan import Plan, unpack_ordering

# A kept order may cost this many times the flops that it had when it was found.
DRIFT = 1.25
# Entries that have gone may be this share of those that are there.
STALE_SHARE = 0.25


def grow_plan(plan: Plan, pattern: Pattern, match: Match) -> Plan:
    ordering, method = unpack_ordering(plan._ordering), plan._method
    is_searched = isinstance(ordering, str) and ordering != "natural"
    kept = plan._symbolic.perm if is_searched else None

    remembers = 0 < match.stale <= STALE_SHARE * len(match.place)
    for with_stale in (True, False) if remembers else (False,):
        triangle = unite(match) if with_stale else (match.lower, match.merge)
        symbolic = analyze_lower(*triangle, ordering, method, kept)
        grown = Plan(pattern, plan._ordering, method, symbolic, plan._fresh_flops)
        if grown.flops <= DRIFT * plan._fresh_flops:
            return grown
    if is_searched:
        symbolic = analyze_lower(match.lower, match.merge, ordering, method)
    return Plan(pattern, plan._ordering, method, symbolic)
