"""The watch on a step, which may neither compile nor allocate arrays."""

import contextlib
import tracemalloc

from numba.core import event

# A step makes tuples and views, which count whenever a collection has emptied Python's free lists.
# A test's vectors must be larger than this.
BOOKKEEPING_BYTES = 40_000


@contextlib.contextmanager
def no_set_up(allowed=BOOKKEEPING_BYTES):
    with event.install_recorder("numba:compiler_lock") as compilations:
        tracemalloc.start()
        try:
            yield
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < allowed
    assert not compilations.buffer
