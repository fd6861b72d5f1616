"""Estimates of a matrix's condition. Â is a definite one, scaled to a unit diagonal."""

from collections.abc import Callable

import numpy as np

from blocksolve.analysis.indexing import Indices, group_by
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.direct import FULL, TRANSPOSED, Run, Sizes
from blocksolve.direct.kinds.base import Floats, irregular, reciprocals
from blocksolve.direct.kinds.parts import Parts, new_summary
from blocksolve.matrix.input.arrays import FLOAT64
from blocksolve.matrix.reading import Stored

# The first step turns a probe towards the weakest direction, and the second measures it. A singular
# direction outgrows the others so fast that more steps would tell nothing new.
INVERSE_ITERATIONS = 2
BULK = 2**20  # the entries, over several worlds, whose energy is summed at once


@np.errstate(all="ignore")
def iterate_inverse(
    backend: Backend,
    sizes: Sizes,
    solve: Callable[[Array, int], object],
    left: np.ndarray | float,
    right: np.ndarray | float,
) -> Floats:
    """1 / ‖(R A C)⁻¹‖₂ from above, by world. `solve` is with A or Aᵀ, in place on one column."""
    worlds, n, _, dtype = sizes[:4]
    x, v = backend.empty((worlds, n, 1), dtype), irregular(n) / np.sqrt(n)
    growth = np.ones((worlds, 1))
    for step in range(INVERSE_ITERATIONS):
        transfer(x, (v / growth / left)[..., None])
        solve(x, TRANSPOSED if step % 2 else FULL)
        v = to_host(x)[..., 0].astype(np.float64) / right
        growth, left, right = np.sqrt(np.einsum("wi,wi->w", v, v))[:, None], right, left
    return reciprocals(growth[:, 0])


class Probe:
    """The workspace of an estimate on the device. `x` is left near the weakest direction."""

    def __init__(self, backend: Backend, sizes: Sizes, parts: Parts) -> None:
        self._backend, self._sizes = backend, sizes
        self._profile, self._fill = parts.profiler()
        self._summary = new_summary(backend, sizes)
        self._growth = backend.empty((sizes.worlds,), FLOAT64)
        self.diagonal, self.x = self._profile.diagonal, self._profile.weights

    def measure(self, solve: Run) -> tuple[Floats, Floats]:
        """‖Â‖₂ and ‖Â⁻¹‖₂ for each world.

        Both are from below: the first by the largest column of Â's factor, and the second by
        inverse iteration.
        """
        backend, sizes = self._backend, self._sizes
        self._fill()
        backend.summarize(self._profile, sizes, self._summary)
        backend.start_probe(self.diagonal, sizes, self.x)
        for _ in range(INVERSE_ITERATIONS):
            solve(None, self.x, self.x, 1)
            backend.advance_probe(self.diagonal, sizes, self.x, self._growth)
        return to_host(self._summary.norm), to_host(self._growth)


def rayleigh_quotients(
    stored: Stored, block_of_row: Indices, worlds: Indices, probe: Array, diagonal: Array
) -> Floats:
    """Bounds on the least eigenvalue of the scaled matrix, from its values, on the host.

    Each block has its own, so that one that is merely ill-conditioned cannot hide another. The
    energy cancels to nothing, so it is summed in about twice the precision.
    """
    rows, columns, slots = stored.pattern.read_entries()
    blocks = int(block_of_row.max()) + 1
    entry_start, by_block = group_by(block_of_row[rows], blocks)
    rows, columns, slots = rows[by_block], columns[by_block], slots[by_block]
    row_start, grouped = group_by(block_of_row, blocks)
    copies = 1 + ((rows != columns) & (stored.pattern.uplo is not None))
    values = to_host(stored.values).reshape(stored.worlds, -1)
    quotients = []
    for chosen in np.array_split(worlds, min(len(worlds), 1 + len(worlds) * len(slots) // BULK)):
        x = probe[chosen].astype(np.float64) / diagonal[chosen]
        force, lost = _exact_products(values[chosen][:, slots].astype(np.float64), x[:, columns])
        terms, more = _exact_products(force, x[:, rows] * copies)
        energy = _exact_sums(terms, more + lost * x[:, rows] * copies, entry_start)
        size = np.add.reduceat((x * probe[chosen])[:, grouped], row_start[:-1], axis=1)
        quotients.append(np.divide(energy, size, np.ones_like(size), where=size > 0).min(axis=1))
    return np.concatenate(quotients)


def _exact_products(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """a · b as a sum of two: the product of their leading halves, which is exact, and the rest."""
    high_a, high_b = ((array.view(np.int64) & -(1 << 27)).view(np.float64) for array in (a, b))
    return high_a * high_b, high_a * (b - high_b) + (a - high_a) * b


def _exact_sums(large: Floats, small: Floats, start: Indices) -> Floats:
    """The sums of `large + small` over segments, whose errors are far under ε times their terms.

    Rounded to a grid that is fine enough to hold the largest sum, the large terms add up exactly
    (Rump, Ogita and Oishi, 2008).
    """
    totals = np.add.reduceat(abs(large), start[:-1], axis=1)
    grid = np.ldexp(4.0, np.frexp(totals)[1]).repeat(np.diff(start), axis=1)
    coarse = (grid + large) - grid
    parts = coarse, (large - coarse) + small
    return np.add(*(np.add.reduceat(part, start[:-1], axis=1) for part in parts))
