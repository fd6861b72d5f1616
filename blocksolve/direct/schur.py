"""Schur complements, J A⁻¹ Jᵀ.

With A = L D Lᵀ it is Yᵀ Y for Y = √D⁻¹ L⁻¹ Jᵀ: half a solve, which passes over the parts of a
mesh that a row of J does not reach. The result is exactly symmetric.
"""

from typing import Any

from blocksolve.analysis.indexing import lengths
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.rows import Rows, stored_rows
from blocksolve.backends import backend_of, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import GRAM_COLUMNS
from blocksolve.direct.diagnosis import check_solve
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import Options
from blocksolve.direct.tables import LastTables
from blocksolve.matrix.input.arrays import as_array, check_out
from blocksolve.matrix.input.staging import Buffers, Staging
from blocksolve.matrix.reading import Stored, is_matrix, read_matrix

# The patterns of J whose tables are kept: a step may take contacts, joints and limits in turn.
JACOBIANS = 4


def read_jacobian(J: Any, n: int, batch: int | None) -> Stored:
    if not is_matrix(J) and (J := as_array(J, "J")).ndim not in (2, 3):
        raise ValueError(f"J must have shape (m, {n}) or (batch, m, {n}), not {J.shape}")
    stored = read_matrix(J)
    if stored.pattern.shape[1] != n:
        raise ValueError(f"J must have shape (m, {n}), not {stored.pattern.shape}")
    if stored.batch not in (None, batch):
        has = "no batch" if batch is None else f"a batch of {batch}"
        raise ValueError(f"J has a batch of {stored.batch}, but the factor has {has}")
    return stored


class Schur:
    """The workspaces of one factor's Schur complements."""

    def __init__(self, options: Options) -> None:
        self._options, self._buffers = options, Buffers(options.backend)
        self._staging = Staging(options.backend, options.dtype)
        self._rows: LastTables[Pattern, tuple[Rows, int]] = LastTables(options.backend, JACOBIANS)

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes + self._staging.nbytes

    def compute(self, numeric: Numeric, J: Stored, out: Any) -> Array:
        backend, dtype, batch = self._options.backend, self._options.dtype, self._options.batch
        m, home = J.pattern.shape[0], backend_of(J.values)
        shape = (m, m) if batch is None else (batch, m, m)
        target = home.empty(shape, dtype) if out is None else check_out(out, shape, dtype, home)
        if target.size and not numeric.sizes.n:
            home.clear(target)
        elif target.size:
            ready = backend.is_ready(target, dtype)
            result = target if ready else self._buffers.get("result", shape, dtype)
            self._multiply(numeric, J, result.reshape(-1, m, m))
            if not ready:
                transfer(target, result)
        return target if out is None else out

    def _multiply(self, numeric: Numeric, J: Stored, result: Array) -> None:
        backend, sizes = numeric.backend, numeric.sizes
        width = -(-J.pattern.shape[0] // GRAM_COLUMNS) * GRAM_COLUMNS
        shape = sizes.worlds, sizes.n, width
        if not self._rows.select(J.pattern):
            backend.require_host_access("take a new pattern of J", "call schur before the capture")
            rows = stored_rows(J.pattern)
            self._rows.add(J.pattern, (rows, int(lengths(rows.start).max())))
        rows, longest = self._rows.use()
        left = right = self._buffers.get("left", shape, sizes.dtype)
        values = self._staging.values(J.values)
        backend.spread(rows, values, J.batch is None, sizes, left)
        if sizes.pivoting.indefinite:  # only a whole solve can be refined
            right = self._buffers.get("right", shape, sizes.dtype)
            sound = numeric.run(None, left, right, width)
        else:
            sound = numeric.solve_half(left, width, longest)
        if self._options.raises and not sound and not backend.is_recording():
            check_solve(numeric, self._options, None, J.values, "J", True)
        backend.gram(left, right, sizes, result)
