"""The shape cache: the plans of recent patterns. It holds no values and never changes a result."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Protocol, TypeVar, cast

# Room for a few meshes of a million rows. The count keeps a stream of small patterns from
# filling those bytes with plans that nobody will ask for again.
MAX_BYTES, MAX_PLANS = 512 * 2**20, 128


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Cached = TypeVar("Cached")


class CacheInfo(NamedTuple):
    """The state of the shape cache.

    Attributes
    ----------
    hits, misses : int
        The look-ups since it was last cleared.
    currsize, nbytes : int
        The plans that it holds, and their memory.
    """

    hits: int
    misses: int
    currsize: int
    nbytes: int


@dataclass(slots=True)
class _Entry:
    key: Hashable
    plan: object
    data: _Sized
    last_use: int
    nbytes: int = 0  # as last counted


_entries: dict[Hashable, _Entry] = {}  # under no lock; see `locks.py`
_clock = itertools.count()
_hits = _misses = 0
on_clear: list[Callable[[], None]] = []  # these let go of what else is kept for plans


def cache_info() -> CacheInfo:
    """The state of the shape cache.

    Returns
    -------
    CacheInfo
        A named tuple of `hits`, `misses`, `currsize` and `nbytes`.
    """
    sizes = [entry.data.nbytes for entry in list(_entries.values())]
    return CacheInfo(_hits, _misses, len(sizes), sum(sizes))


def cache_clear() -> None:
    """Empty the shape cache and reset its counts. Plans and factors in use are not affected."""
    global _entries, _hits, _misses
    # A new dict: `clear` would corrupt an insertion that is comparing two patterns at that moment.
    _entries, _hits, _misses = {}, 0, 0
    for forget in on_clear:
        forget()


def lookup(key: Hashable, analyze: Callable[[], tuple[Cached, _Sized]]) -> Cached:
    """The plan of `key`. Threads that miss together each analyse, and all take the first plan."""
    global _hits, _misses
    entry = _entries.get(key)
    if entry is None:
        _misses += 1
        entry = _entries.setdefault(key, _Entry(key, *analyze(), next(_clock)))
        trim(entry.data)
    else:
        _hits += 1
        entry.last_use = next(_clock)
    return cast(Cached, entry.plan)


def trim(grown: _Sized) -> None:
    """Restore the bounds. A plan grows when it is first factored, and a little after that.

    To count all the plans again would take as long as a small one's analysis.
    """
    entries, small = list(_entries.values()), MAX_BYTES // MAX_PLANS // 4
    for entry in entries:
        if entry.data is grown or entry.nbytes > small:
            entry.nbytes = entry.data.nbytes
    held = sum(map(attrgetter("nbytes"), entries))
    if len(entries) > MAX_PLANS or held > MAX_BYTES:
        # A plan that can never fit must not push out those that do.
        entries.sort(key=lambda entry: entry.last_use if entry.nbytes <= MAX_BYTES else -1)
    while entries and (len(entries) > MAX_PLANS or held > MAX_BYTES):
        oldest = entries.pop(0)
        _entries.pop(oldest.key, None)
        held -= oldest.nbytes
