"""The shape cache: the plans of recent patterns. It holds no values and never changes a result."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeVar, cast

from blocksolve._locks import new_lock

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


_plans: OrderedDict[Hashable, _Sized] = OrderedDict()  # the least recently used comes first
_hits = _misses = 0
_lock = new_lock()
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
        plan = _plans.get(key)
        if plan is not None:
            _hits += 1
            _plans.move_to_end(key)
            return cast(Cached, plan)
        _misses += 1
    new = analyze()
    with _lock:
        plan = _plans.setdefault(key, new)
    trim()
    return cast(Cached, plan)


def trim() -> None:
    """Restore the bounds. A plan grows when it is first factored."""
    with _lock:
        held = _held_bytes()
        if held > MAX_BYTES:  # a plan that can never fit must not push out those that do
            for key in [key for key, plan in _plans.items() if plan._nbytes > MAX_BYTES]:
                held -= _plans.pop(key)._nbytes
        while _plans and (len(_plans) > MAX_PLANS or held > MAX_BYTES):
            held -= _plans.popitem(last=False)[1]._nbytes


def _held_bytes() -> int:
    return sum(plan._nbytes for plan in _plans.values())
