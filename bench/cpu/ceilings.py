"""The machine's flop and bandwidth ceilings, and the least work that each workload must do."""

import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Rows of a product long enough for DGEMM's peak, and bytes far beyond any last-level cache.
THOROUGH = 1536, 2**29
ROUGH = 512, 2**27
# A row of this many entries keeps GEMV's vector in the first-level cache.
GEMV_COLUMNS = 2048
REPEATS = 5

PRODUCTS_PER_ITERATION = {"bicgstab": 2, "gmres": 1, "cg": 1}


class Work(NamedTuple):
    """Floating-point operations, and bytes read or written. Index tables are left out."""

    flops: float
    bytes: float


def measure(thorough: bool) -> dict[str, float]:
    """The best rates a second that BLAS reaches, on the threads that it has been given."""
    n, nbytes = THOROUGH if thorough else ROUGH
    square, product = np.ones((n, n)), np.empty((n, n))
    flat = np.ones(nbytes // 8)
    rows, x = flat.reshape(-1, GEMV_COLUMNS), np.ones(GEMV_COLUMNS)
    # Some processors read one stream faster, and others several.
    reading = min(_best(lambda: flat @ flat), _best(lambda: rows @ x))
    multiplying = _best(lambda: np.matmul(square, square, out=product))
    return {"flops": 2 * n**3 / multiplying, "bytes": nbytes / reading}


def factoring(plan: Any, entries: int, worlds: int = 1) -> Work:
    """Read each world's `entries` values, and write its factor."""
    return Work(worlds * plan.flops, 8 * worlds * (entries + plan.nnz))


def solving(plan: Any, columns: int) -> Work:
    """Read the factor on the way down and on the way up, and each vector once."""
    return Work(4 * plan.nnz * columns, 16 * (plan.nnz + len(plan.perm) * columns))


def factoring_and_solving(plan: Any, entries: int, worlds: int = 1) -> Work:
    """Both at once, with the factor still in the cache for the solve."""
    flops, nbytes = factoring(plan, entries, worlds)
    return Work(flops + 4 * worlds * plan.nnz, nbytes + 16 * worlds * len(plan.perm))


def multiplying(A: Any, nbytes: int, products: int = 1) -> Work:
    """Products with `A`, of which each reads `nbytes` of the matrix, and moves two vectors."""
    return Work(2 * A.nnz * products, (nbytes + 16 * A.shape[0]) * products)


def _best(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=1, repeat=REPEATS))
