"""`assume_a="pos"`: the factor of a positive definite matrix, which needs no scaling."""

from typing import Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices, group_by
from blocksolve.backends import to_host
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL, LOWER_HALF, Pivoting
from blocksolve.direct.kinds.base import Floats, Tuning
from blocksolve.direct.kinds.symmetric import Probe, Symmetric
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import or_float64
from blocksolve.errors import NotPositiveDefiniteError
from blocksolve.matrix.reading import Stored

# A pivot fails unless it exceeds this many ε · |A[r, r]|, plus the smallest normal number, below
# which its reciprocal could overflow.
PIVOT_EPSILONS = 4
BULK = 2**20  # the entries, over several worlds, whose energy is summed at once


class Cholesky(Symmetric):
    fuses, error_type = True, NotPositiveDefiniteError

    def __init__(self, plan: PlanData, options: Options, tuning: Tuning, old: Self | None) -> None:
        self._floor, self._symbolic = tuning.pivot_floor, plan.symbolic
        relative, tiny = (
            self._floor or PIVOT_EPSILONS * options.epsilon,
            np.finfo(options.dtype).tiny,
        )
        self._lay_out(plan, options, Pivoting(relative, float(tiny), floors=self._floor > 0), old)
        self._run = self._link(self._mirrors, self.parts, self.verdicts.status)

    def run(
        self, values: Array | None, b: Array, x: Array, columns: int, where: Array | None = None
    ) -> bool:
        if not self.parts or (values is None and not columns):
            return True
        return self._run(values, b, x, columns, where, FULL, self._least_rcond if columns else 0.0)

    def split_schur(self, Jt: Array, mixed: Array) -> tuple[Array, Array, bool]:
        """Both are √D⁻¹ L⁻¹ Jᵀ: half a solve, which passes over what a row of J does not reach."""
        sound = self.run(None, mixed, mixed, 1)  # half a solve shows too little to be judged
        self._run(None, Jt, Jt, Jt.shape[-1], None, LOWER_HALF)
        return Jt, Jt, sound

    def negative_eigenvalues(self) -> NDArray[np.int64]:
        return np.zeros(self._sizes.worlds, np.int64)

    def explain_pivot(self, A: scipy.sparse.csr_array, row: int, where: str) -> str:
        diagonal = A[row, row]
        if diagonal <= 0:
            cause = (
                f"the diagonal of row {row} is {diagonal!s}; it must be stored and positive. For a "
                "constraint system, pass assume_a='sym'"
            )
        elif diagonal * (self._floor or 1) <= 2 * np.finfo(A.dtype).tiny:
            cause = f"the diagonal of row {row} is {diagonal!s}, which underflows; rescale it"
        else:
            cause = (
                f"the pivot of row {row} is negative or lost in rounding. If the matrix may be "
                f"indefinite, pass assume_a='sym'{' in place of pivot_floor' * bool(self._floor)}. "
                f"Otherwise look for a body or a variable that nothing holds{or_float64(A.dtype)}"
            )
        return f"the matrix is not positive definite{where}: {cause}"

    def _confirm(self, rcond: Floats, norm: Floats, probe: Probe, stored: Stored) -> Floats:
        """Lower the estimates that rounding may have raised above ε.

        A pivot gathers one rounding error for each entry of its row. In a long row of equal entries
        they add up, and make the factor of a singular matrix look as if it were not.
        """
        epsilon, longest = self._options.epsilon, np.diff(self._symbolic.block_start).max()
        doubtful = (rcond >= epsilon) & (rcond < epsilon * longest)
        if doubtful.any() and len(worlds := (doubtful & ~self._floored()).nonzero()[0]):
            weakest = to_host(probe.x), to_host(probe.diagonal)
            least = _rayleigh_quotients(stored, self._symbolic.block_of_row, worlds, *weakest)
            rcond[worlds] = np.minimum(rcond[worlds], np.maximum(least, 0) / norm[worlds])
        return rcond

    def _floored(self) -> np.ndarray:
        return to_host(self.verdicts.floored) > 0


def _rayleigh_quotients(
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
