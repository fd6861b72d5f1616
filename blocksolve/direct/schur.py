"""Schur complements, J A⁻¹ Jᵀ: spread J into columns, solve, and multiply."""

from typing import Any

from blocksolve.analysis.storage.rows import Rows, stored_rows
from blocksolve.backends import backend_of, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import GRAM_COLUMNS, Sizes
from blocksolve.direct.arguments import RecentTables
from blocksolve.direct.kinds.base import Factorization
from blocksolve.direct.options import Options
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

    def __init__(self, n: int, options: Options) -> None:
        self._options, self._sizes = options, Sizes(options.worlds, n, 0, options.dtype)
        self._buffers = Buffers(options.backend)
        self._staging = Staging(options.backend, options.dtype)
        self._rows: RecentTables[Rows] = RecentTables(options.backend, JACOBIANS)

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes + self._staging.nbytes

    def compute(self, factorization: Factorization, J: Stored, out: Any) -> Array:
        backend, dtype, batch = self._options[:3]
        m, home = J.pattern.shape[0], backend_of(J.values)
        shape = (m, m) if batch is None else (batch, m, m)
        target = home.empty(shape, dtype) if out is None else check_out(out, shape, dtype, home)
        if target.size and not self._sizes.n:
            home.clear(target)
        elif target.size:
            ready = backend.is_ready(target, dtype)
            result = target if ready else self._buffers.get("result", shape, dtype)
            self._multiply(factorization, J, result.reshape(-1, m, m))
            if not ready:
                transfer(target, result)
        return target if out is None else out

    def _multiply(self, factorization: Factorization, J: Stored, result: Array) -> None:
        backend, sizes = self._options.backend, self._sizes
        if not self._rows.select(J.pattern):
            backend.require_host_access("take a new pattern of J", "call schur before the capture")
            self._rows.add(J.pattern, stored_rows(J.pattern))
        width = -(-J.pattern.shape[0] // GRAM_COLUMNS) * GRAM_COLUMNS
        Jt = self._buffers.get("Jt", (sizes.worlds, sizes.n, width), sizes.dtype)
        mixed = self._buffers.get("mixed", (sizes.worlds, sizes.n), sizes.dtype)
        values = self._staging.values(J.values)
        backend.spread(self._rows.use(), values, J.batch is None, sizes, Jt, mixed)
        left, right, sound = factorization.split_schur(Jt, mixed)
        if not sound and not backend.is_recording():
            factorization.check_solve(None, J.values, "J", warns=True)
        backend.gram(left, right, factorization.is_symmetric, sizes, result)
