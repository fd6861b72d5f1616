"""A new pattern against one that is known: which entries they share, and their union."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Gather, Indices, arange, offsets, unset
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.lower import Lower, read_lower


class Match(NamedTuple):
    """Both triangles are in the caller's numbering."""

    known: Lower
    lower: Lower
    merge: Gather | None  # see `read_lower`
    is_part: bool  # whether the known tables serve; they must check any stored mirrors
    place: Indices  # if so, for each entry of `lower`, the same one of `known`


def match_pattern(known: Lower, pattern: Pattern) -> Match:
    lower, merge = read_lower(pattern)
    place, new = _locate(known, lower, most_new=0)
    is_part = not new and (len(known.mirrors) > 0 or not len(lower.mirrors))
    return Match(known, lower, merge, is_part, place)


def map_part(match: Match, slots: int) -> Gather:
    """The map from the pattern's values to the `slots` values that the known triangle indexes."""
    return _map_entries(match.lower, match.merge, match.known, match.place, slots)


def unite(match: Match, most_stale: float) -> tuple[Lower, Gather] | None:
    """The triangle of both patterns, and the map from the new one's values to its own.

    It is None if the new pattern lacks none of the known entries, or more than `most_stale`.
    """
    known, lower = match.known, match.lower
    place, new = _locate(known, lower, most_new=len(lower.columns))
    count, mirrored = len(known.columns) + new, len(lower.mirrors) > 0
    if not 0 < count - len(place) <= most_stale:
        return None
    cells = arange(count * (1 + mirrored))
    union = Lower(
        np.zeros_like(known.start), np.empty(count, np.int32), cells[:count], cells[count:]
    )
    _unite_rows(known, lower, place, union)
    if mirrored:
        union.mirrors[union.start[1:] - 1] -= count
    return union, _map_entries(lower, match.merge, union, place, len(cells))


def intersect(match: Match) -> Lower:
    """The entries of the new triangle that are known. They keep their slots."""
    start, columns, slots, _ = match.lower
    is_known = _locate(match.known, match.lower, most_new=len(columns))[0] >= 0
    return Lower(offsets(is_known)[start], columns[is_known], slots[is_known], arange(0))


def _locate(known: Lower, lower: Lower, most_new: int) -> tuple[Indices, int]:
    """Each entry's place in `known` or -1, and how many are -1. It stops after too many."""
    place, entry_of = np.empty_like(lower.columns), unset(len(lower.start))
    return place, _find_places(known, lower, most_new, entry_of, place)


def _map_entries(
    lower: Lower, merge: Gather | None, target: Lower, place: Indices, slots: int
) -> Gather:
    source = unset(slots)
    _find_sources(lower, target, place, source)
    start = np.empty(slots + 1, np.int32)
    through = Gather(arange(0), arange(0)) if merge is None else merge
    room = slots if merge is None else 2 * len(merge.slots)  # a triangle may serve its mirror too
    gather = Gather(start, np.empty(room, np.int32))
    _compose(source, through, gather)
    return Gather(start, gather.slots[: start[-1]])


@kernel
def _find_places(
    known: Lower, lower: Lower, most_new: int, entry_of: Indices, place: Indices
) -> int:
    """Fill `place` as `_locate` says. `entry_of` is workspace: one known row, by column."""
    new = 0
    for row in range(len(lower.start) - 1):
        for e in range(known.start[row], known.start[row + 1]):
            entry_of[known.columns[e]] = e
        for e in range(lower.start[row], lower.start[row + 1]):
            found = entry_of[lower.columns[e]]
            place[e] = found if found >= known.start[row] else -1
            new += place[e] < 0
        if new > most_new:
            break
    return new


@kernel
def _unite_rows(known: Lower, lower: Lower, place: Indices, union: Lower) -> None:
    """Each row has its new entries, and then the known ones. `place` turns to the union's."""
    count = 0
    for row in range(len(lower.start) - 1):
        first = count
        for e in range(lower.start[row], lower.start[row + 1]):
            count += place[e] < 0
        shift = count - known.start[row]
        for e in range(lower.start[row], lower.start[row + 1]):
            if place[e] < 0:
                place[e], union.columns[first] = first, lower.columns[e]
                first += 1
            else:
                place[e] += shift
        for e in range(known.start[row], known.start[row + 1]):
            union.columns[e + shift] = known.columns[e]
        count = union.start[row + 1] = known.start[row + 1] + shift


@kernel
def _find_sources(lower: Lower, target: Lower, place: Indices, source: Indices) -> None:
    """For each of the target's slots that `lower` has an entry for, set `source` to its slot."""
    mirrors = lower.mirrors if len(lower.mirrors) else lower.slots
    for e in range(len(place) if len(target.mirrors) else 0):
        source[target.mirrors[place[e]]] = mirrors[e]
    for e in range(len(place)):
        source[target.slots[place[e]]] = lower.slots[e]


@kernel
def _compose(source: Indices, merge: Gather, gather: Gather) -> None:
    """Fill `gather` with `merge` followed by `source`. An empty `merge` is the identity."""
    count = gather.start[0] = 0
    for cell in range(len(source)):
        if source[cell] >= 0 and not len(merge.start):
            gather.slots[count] = source[cell]
            count += 1
        elif source[cell] >= 0:
            for e in range(merge.start[source[cell]], merge.start[source[cell] + 1]):
                gather.slots[count] = merge.slots[e]
                count += 1
        gather.start[cell + 1] = count
