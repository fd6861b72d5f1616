"""Schur complements, J A⁻¹ Jᵀ: spread J into columns, solve, and multiply."""

from typing import Any

import numpy as np

from blocksolve.analysis.storage.rows import Rows, stored_rows
from blocksolve.backends import backend_of, to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import GRAM_COLUMNS, Sizes
from blocksolve.direct.arguments import RecentTables
from blocksolve.direct.kinds.base import Factorization
from blocksolve.direct.options import Options
from blocksolve.errors import Failure
from blocksolve.matrix.assembly.operands import Setting, Workspace
from blocksolve.matrix.contacts import Jacobian, read_live_rows, rows_on
from blocksolve.matrix.input.arrays import as_array, check_out
from blocksolve.matrix.input.staging import Buffers, Staging
from blocksolve.matrix.reading import Stored, is_matrix, read_matrix

# The patterns of J whose tables are kept: a step may take contacts, joints and limits in turn.
JACOBIANS = 4


def read_jacobian(J: Any, n: int, batch: int | None) -> Stored | Jacobian:
    if not isinstance(J, Jacobian):
        if not is_matrix(J) and (J := as_array(J, "J")).ndim not in (2, 3):
            raise ValueError(f"J must have shape (m, {n}) or (batch, m, {n}), not {J.shape}")
        J = read_matrix(J)
    if _shape_of(J)[1] != n:
        raise ValueError(f"J must have shape (m, {n}), not {_shape_of(J)}")
    if J.batch not in (None, batch):
        has = "no batch" if batch is None else f"a batch of {batch}"
        raise ValueError(f"J has a batch of {J.batch}, but the factor has {has}")
    return J


def _shape_of(J: Stored | Jacobian) -> tuple[int, int]:
    return J.shape if isinstance(J, Jacobian) else J.pattern.shape


class Schur:
    """The workspaces of one factor's Schur complements."""

    def __init__(self, n: int, options: Options) -> None:
        self._options, self._sizes = options, Sizes(options.worlds, n, 0, options.dtype)
        self._buffers = Buffers(options.backend)
        self._staging = Staging(options.backend, options.dtype)
        self._rows: RecentTables[Rows] = RecentTables(options.backend, JACOBIANS)
        self._contact_buffers = Workspace()

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes + self._staging.nbytes

    def compute(self, factorization: Factorization, J: Stored | Jacobian, out: Any) -> Array:
        backend, dtype, batch = self._options[:3]
        m, home = _shape_of(J)[0], backend_of(J.values)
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

    def _multiply(self, factorization: Factorization, J: Stored | Jacobian, result: Array) -> None:
        backend, sizes = self._options.backend, self._sizes
        width = -(-_shape_of(J)[0] // GRAM_COLUMNS) * GRAM_COLUMNS
        Jt = self._buffers.get("Jt", (sizes.worlds, sizes.n, width), sizes.dtype)
        mixed = self._buffers.get("mixed", (sizes.worlds, sizes.n), sizes.dtype)
        if isinstance(J, Jacobian):
            contacts = rows_on(J, Setting(*self._options[:3]), self._contact_buffers)
            backend.spread_contacts(contacts, Jt, mixed)
        else:
            self._spread(J, Jt, mixed)
        left, right, sound = factorization.split_schur(Jt, mixed)
        if not sound and not backend.is_recording():
            if isinstance(J, Jacobian) and self._options.raises:
                _check_indices(J, factorization.verdicts.failure)
            factorization.check_solve(None, J.values, "J", warns=True)
        backend.gram(left, right, factorization.is_symmetric, sizes, result)

    def _spread(self, J: Stored, Jt: Array, mixed: Array) -> None:
        backend = self._options.backend
        if not self._rows.select(J.pattern):
            backend.require_host_access("take a new pattern of J", "call schur before the capture")
            self._rows.add(J.pattern, stored_rows(J.pattern))
        values = self._staging.values(J.values)
        backend.spread(self._rows.use(), values, J.batch is None, self._sizes, Jt, mixed)


def _check_indices(J: Jacobian, failure: Array) -> None:
    """Kernels turn bad indices into NaN, so only the worlds that show one need be read."""
    for world in np.flatnonzero(to_host(failure) == Failure.NONFINITE):
        read_live_rows(J, None if J.batch is None else int(world))
