"""The shape cache: the plans of recent patterns. It holds no values and never changes a result."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeVar, cast

from blocksolve._locks import new_shared_lock

# Room for a few meshes of a million rows. The count keeps a stream of small patterns from
# filling those bytes with plans that nobody will ask for again.
MAX_BYTES, MAX_PLANS = 512 * 2**20, 128


class _Sized(Protocol):
    @property
    def _nbytes(self) -> int: ...


Cached = TypeVar("Cached", bound=_Sized)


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


# The least recently used comes first. An entry repeats its key, to be put back under the same one.
_plans: dict[Hashable, tuple[Hashable, _Sized]] = {}
_hits = _misses = 0
_lock = new_shared_lock()
on_clear: list[Callable[[], None]] = []  # these let go of what else is kept for plans


def cache_info() -> CacheInfo:
    """The state of the shape cache.

    Returns
    -------
    CacheInfo
        A named tuple of `hits`, `misses`, `currsize` and `nbytes`.
    """
    with _lock:
        return CacheInfo(_hits, _misses, len(_plans), _held_bytes())


def cache_clear() -> None:
    """Empty the shape cache and reset its counts. Plans and factors in use are not affected."""
    global _hits, _misses
    with _lock:
        _plans.clear()
        _hits = _misses = 0
    for forget in on_clear:
        forget()


def lookup(key: Hashable, analyze: Callable[[], Cached]) -> Cached:
    """The plan of `key`. Analysis runs outside the lock, so that it holds up no other pattern."""
    global _hits, _misses
    with _lock:
        entry = _plans.pop(key, None)
        if entry is not None:
            _hits += 1
            _plans[entry[0]] = entry
            return cast(Cached, entry[1])
        _misses += 1
    new = analyze()
    with _lock:
        _, plan = _plans.setdefault(key, (key, new))
    trim()
    return cast(Cached, plan)


def trim() -> None:
    """Restore the bounds. A plan grows when it is first factored."""
    with _lock:
        entries = list(_plans.values())
        held = sum(plan._nbytes for _, plan in entries)
        if held > MAX_BYTES:  # a plan that can never fit must not push out those that do
            entries.sort(key=lambda entry: entry[1]._nbytes <= MAX_BYTES)
        for key, plan in entries:
            if len(_plans) <= MAX_PLANS and held <= MAX_BYTES:
                return
            _plans.pop(key, None)
            held -= plan._nbytes


def _held_bytes() -> int:
    return sum(plan._nbytes for _, plan in list(_plans.values()))
