"""The library's tuning constants, lowered so that blocked and threaded code runs on small input."""

import contextlib

import pytest
from numba.core.dispatcher import Dispatcher

import blocksolve as bs
from blocksolve.analysis.graph import costs
from blocksolve.analysis.symbolic import supernodes
from blocksolve.backends.cpu.direct.packed import part as packed_part
from blocksolve.backends.cpu.direct.supernodal import part as supernodal_part
from blocksolve.backends.cpu.iterative import sweeps, triangles
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cuda.direct.supernodal import tables
from blocksolve.direct import cache, plan
from blocksolve.matrix import quantized
from blocksolve.preconditioners.amg import hierarchy

# Each of these can be lowered without the others.
LOWERED = {
    "supernodes": [
        (costs, "THIN_FLOPS_PER_ENTRY", 0),
        (costs, "BATCHED_FLOPS_PER_ENTRY", 0),
        (costs, "PACKED_ROWS", 4),
    ],
    "panels": [(supernodes, "PANEL_COLUMNS", 6), (supernodal_part, "TILE_ROWS", 32)],
    "pieces": [
        (supernodal_part, "NUMBERS_PER_UNIT", 1),
        (tables, "SUBTREE_COST", 2048),
    ],
    "chunks": [(packed_part, "CHUNK_NUMBERS", 64), (packed_part, "FEWEST_NUMBERS", 0)],
    "streams": [(packed_part, "STREAMED_BYTES", 0)],
    "repairs": [(plan, "PLAN_FLOPS", 0), (plan, "PLAN_FLOPS_PER_ENTRY", 0)],
    "sweeps": [
        (sweeps, "LEAST_SHARED", 0),
        (triangles, "LEAST_RUN", 0),
        (triangles, "PIECE_VALUES", 32),
    ],
    "levels": [(hierarchy, "ALWAYS_FACTORED", 6), (hierarchy, "MOST_FACTORED", 0)],
    "integers": [
        (quantized, name, 0) for name in ("LEAST_BLOCK_BYTES", "LEAST_BYTES", "FEWEST_ROWS")
    ],
    "cache": [(cache, "MAX_PLANS", 1)],
}


@contextlib.contextmanager
def lowered(names=LOWERED):
    """Even the smallest job is shared out meanwhile. No plan crosses the boundary."""
    before = bs.get_num_threads()
    bs.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(threads, "NANOSECONDS_PER_WORKER", 1)
            for module, constant, value in (item for name in names for item in LOWERED[name]):
                assert not _is_compiled_in(module, constant), "the kernel cache would keep it"
                patch.setattr(module, constant, value)
            yield
    finally:
        bs.cache_clear()
        bs.set_num_threads(before)


def _is_compiled_in(module, constant):
    kernels = [item for item in vars(module).values() if isinstance(item, Dispatcher)]
    return any(constant in kernel.py_func.__code__.co_names for kernel in kernels)
