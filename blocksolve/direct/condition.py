"""The determinant, the inertia and the condition estimate."""

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices, group_by
from blocksolve.backends import to_host
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import Profile, Summary
from blocksolve.direct.diagnosis import warn_of_condition
from blocksolve.direct.indefinite import Indefinite
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import EPSILON
from blocksolve.matrix.input.arrays import FLOAT64
from blocksolve.matrix.reading import Stored

# The first step turns the probe towards the weakest direction, and the second measures it. A
# singular direction outgrows the others so fast that more steps would tell nothing new.
INVERSE_ITERATIONS = 2
BULK = 2**20  # the entries, over several worlds, that are held in extended precision at once

Floats = NDArray[np.float64]


def log_determinants(numeric: Numeric) -> Floats:
    profile = numeric.profile()
    logdet = _summarize(numeric, profile).logdet
    if isinstance(numeric, Indefinite):
        logdet -= 2 * _summarize(numeric, profile._replace(pivots=numeric.scales)).logdet
    return _nan_where_failed(numeric, logdet)


def inertias(numeric: Numeric) -> tuple[Indices, Indices]:
    """Each world's positive and negative pivots. One that failed has none."""
    sound = to_host(numeric.status) == 0
    negative = np.zeros(len(sound), np.int64)
    if isinstance(numeric, Indefinite):
        negative = _summarize(numeric, numeric.profile()).negatives.astype(np.int64)
    return sound * (numeric.sizes.n - negative), sound * negative


class Probe:
    """Estimates ‖Â‖₂ and ‖Â⁻¹‖₂ for each world, where Â is A scaled to a unit diagonal.

    An indefinite matrix is equilibrated instead, and its norm taken as 1. Both estimates are from
    below: the first by the largest column of Â's factor, the second by inverse iteration.
    """

    def __init__(self, numeric: Numeric) -> None:
        self._numeric = numeric
        profile, self._fill_profile = numeric.profiler()
        self._profile, self._summary = profile, _new_summary(numeric)
        self._growth = numeric.backend.empty((numeric.sizes.worlds,), FLOAT64)
        self.diagonal, self.x = profile.diagonal, profile.weights

    def measure(self) -> tuple[Floats, Floats]:
        """The two norms, on the host. `x` is left near the weakest direction."""
        backend, sizes = self._numeric.backend, self._numeric.sizes
        self._fill_profile()
        backend.summarize(self._profile, sizes, self._summary)
        backend.start_probe(self.diagonal, sizes, self.x)
        for _ in range(INVERSE_ITERATIONS):
            self._numeric.substitute(self.x)
            backend.advance_probe(self.diagonal, sizes, self.x, self._growth)
        return to_host(self._summary.norm), to_host(self._growth)


def reciprocal_conditions(numeric: Numeric) -> Floats:
    if not numeric.sizes.n or not numeric.sizes.worlds:
        return np.ones(numeric.sizes.worlds)
    return _reciprocals(numeric, *Probe(numeric).measure())


def check_condition(numeric: Numeric, stored: Stored, probe: Probe | None) -> Floats | None:
    """Warn if a world is singular. Return the estimates, unless one world is far from that."""
    sizes = numeric.sizes
    if not sizes.n or not sizes.worlds:
        return None
    probe, epsilon = probe or Probe(numeric), EPSILON[sizes.dtype]
    norm, growth = probe.measure()
    if sizes.worlds == 1 and norm.item() * growth.item() * epsilon * sizes.n < 1:
        return None
    rcond = _reciprocals(numeric, norm, growth)
    if not sizes.pivoting.indefinite and rcond.min() < epsilon * sizes.n:
        _settle_doubts(numeric, stored, probe, norm, rcond)
    _warn_if_singular(rcond, sizes.dtype, stored.batch is not None)
    return rcond


def _reciprocals(numeric: Numeric, norm: Floats, growth: Floats) -> Floats:
    with np.errstate(all="ignore"):
        rcond = np.minimum(1 / (norm * growth), 1)
    return _nan_where_failed(numeric, np.fmax(rcond, 0))  # an overflow is a zero


def _settle_doubts(
    numeric: Numeric, stored: Stored, probe: Probe, norm: Floats, rcond: Floats
) -> None:
    """Lower the estimates that rounding may have raised above ε.

    A pivot gathers one rounding error for each entry of its row. In a long row of equal entries
    they add up, and make the factor of a singular matrix look as if it were not.
    """
    plan, epsilon = numeric.plan, EPSILON[numeric.sizes.dtype]
    longest, unaltered = np.diff(plan._symbolic.block_start).max(), to_host(numeric.floored) == 0
    doubtful = np.flatnonzero((rcond >= epsilon) & (rcond < epsilon * longest) & unaltered)
    if len(doubtful):
        x, diagonal = to_host(probe.x), to_host(probe.diagonal)
        quotients = _rayleigh_quotients(stored, plan.block_of_row, doubtful, x, diagonal)
        rcond[doubtful] = np.minimum(rcond[doubtful], np.maximum(quotients, 0) / norm[doubtful])


def _rayleigh_quotients(
    stored: Stored, block_of_row: Indices, worlds: Indices, probe: Array, diagonal: Array
) -> Floats:
    """Bounds on Â's least eigenvalue, from its values, on the host in extended precision.

    Each block has its own, so that one that is merely ill-conditioned cannot hide another.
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
        x = probe[chosen].astype(np.longdouble) / diagonal[chosen]
        terms = x[:, rows] * x[:, columns] * values[chosen][:, slots] * copies
        energy = np.add.reduceat(np.ascontiguousarray(terms), entry_start[:-1], axis=1)
        size = np.add.reduceat((x * probe[chosen])[:, grouped], row_start[:-1], axis=1)
        quotients.append(np.divide(energy, size, np.ones_like(size), where=size > 0).min(axis=1))
    return np.concatenate(quotients).astype(np.float64)


def _warn_if_singular(rcond: Floats, dtype: DType, batched: bool) -> None:
    singular = np.flatnonzero(rcond < EPSILON[dtype])
    if not len(singular):
        return
    first = singular[0]
    where = f" in {len(singular)} of {len(rcond)} worlds, first in world {first}" if batched else ""
    warn_of_condition(
        f"the matrix is singular to {dtype} precision{where} (rcond ≈ {rcond[first]:.1e}), so its "
        "solutions may have no correct digits",
        dtype,
    )


def _summarize(numeric: Numeric, profile: Profile) -> Summary:
    """The totals, on the host."""
    backend, sizes = numeric.backend, numeric.sizes
    if not sizes.n or not sizes.worlds:
        return Summary(np.zeros(sizes.worlds), np.ones(sizes.worlds), np.zeros(sizes.worlds))
    summary = _new_summary(numeric)
    backend.summarize(profile, sizes, summary)
    return Summary(*map(to_host, summary))


def _new_summary(numeric: Numeric) -> Summary:
    shape = (numeric.sizes.worlds,)
    return Summary(*(numeric.backend.empty(shape, FLOAT64) for _ in Summary._fields))


def _nan_where_failed(numeric: Numeric, figures: Floats) -> Floats:
    return np.where(to_host(numeric.status) == 0, figures, np.nan)
