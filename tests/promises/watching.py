"""The watch on a step, which may neither compile nor allocate arrays."""

import contextlib
import tracemalloc

from numba.core import event

# A step makes a few tuples and views. A test's vectors must be several times this.
BOOKKEEPING_BYTES = 24_000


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
