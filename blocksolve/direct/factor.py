"""The factor of a matrix, and the solves with it."""

from typing import Any, Self

import numpy as np

from blocksolve.backends import to_host
from blocksolve.backends.iterative_protocol import Flow
from blocksolve.backends.protocol import Array
from blocksolve.direct.condition import log_determinants, reciprocal_conditions, warn_if_singular
from blocksolve.direct.diagnosis import diagnose
from blocksolve.direct.inverse import INTERRUPTED, Inverse
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import Options
from blocksolve.direct.plan import Plan
from blocksolve.matrix.arrays import made_ready
from blocksolve.matrix.reading import Stored, read_update
from blocksolve.matrix.staging import overwrites_input


class Factor(Inverse):
    """A snapshot of a matrix, factored. Made by `blocksolve.factor` or `Plan.factor`.

    `F @ b` and `F(b)` mean `F.solve(b)`. Unbatched, it is SciPy's `LinearOperator` for the inverse,
    so it serves as `M=` in SciPy's solvers. Calls from several threads take turns.
    """

    _rcond: np.ndarray | None = None  # kept only while the first values stand

    def __init__(self, plan: Plan, stored: Stored, options: Options) -> None:
        self._start(plan, options)
        self._factor(stored, made_ready(options.backend, stored.values, options.dtype))
        if options.raises:
            self._rcond = reciprocal_conditions(self._numeric, stored)
            warn_if_singular(self._rcond, options.dtype, options.batch is not None)

    def _start(self, plan: Plan, options: Options) -> None:
        super().__init__(plan._pattern.shape, options)
        self._numeric = Numeric(plan, options)

    @property
    def plan(self) -> Plan:
        """The plan of the pattern that was last factored."""
        return self._numeric.plan

    @property
    def nbytes(self) -> int:
        """The memory of the factor and its workspaces, without the tables that its plan shares."""
        return self._numeric.nbytes + self._staging.nbytes

    def refactor(self, A: Any) -> Self:
        """Factor new values in place of the old, with no condition estimate.

        If this raises for the values, so does `solve`, until a `refactor` succeeds. Input of the
        wrong shape or type leaves the factor as it was.

        Parameters
        ----------
        A : matrix or array
            A bare array is values, in the stored order of the matrix that was last passed. A matrix
            with another pattern is analysed again. The batch, the size and the type never change.

        Returns
        -------
        Factor
            This factor.
        """
        with self._lock:
            stored = self._read(A)
            self._factor(stored, self._staging.values(stored.values))
        return self

    def factor_solve(self, A: Any, b: Any, *, out: Any = None) -> Array:
        """`refactor(A)` and then `solve(b, out=out)`, in one pass over small blocks."""
        vectors = self._check_vectors(b, out)
        with self._lock:
            stored = self._read(A)
            values = self._staging.values(stored.values, vectors)
            if self._options.raises and overwrites_input(vectors):  # an error must not cost `b`
                self._factor(stored, values)
                return self._solve(vectors)
            source, target = self._staging.vectors(vectors, in_place=True)
            self._factor(stored, values, source, target, vectors.columns)
            return self._staging.deliver(vectors, target)

    def logdet(self) -> Any:
        """The logarithm of the determinant.

        Returns
        -------
        float or ndarray
            For a batch, a float64 for each world, on the host. NaN where a world failed.
        """
        with self._lock:
            self._require_factor()
            return self._by_world(log_determinants(self._numeric))

    def rcond(self) -> Any:
        """An estimate of the reciprocal condition number, with the diagonal scaled to ones.

        Returns
        -------
        float or ndarray
            Shaped as `logdet` is. Under the type's ε, solutions may have no correct digits.
        """
        with self._lock:
            self._require_factor()
            known = self._rcond
            return self._by_world(
                reciprocal_conditions(self._numeric) if known is None else known.copy()
            )

    rmatvec = rmatmat = _rmatvec = _rmatmat = Inverse.matvec

    def _transpose(self) -> Self:
        return self

    _adjoint = _transpose

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            return self.plan, self._options, self._numeric.dump(), self._failure, self._rcond

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        plan, options, contents, failure, rcond = state
        self._start(plan, options)
        self._numeric.load(contents)
        self._failure, self._rcond = failure, rcond

    def _read(self, A: Any) -> Stored:
        _, dtype, batch, _, uplo = self._options
        return read_update(A, self.plan._pattern, uplo, batch, dtype)

    def _factor(
        self, stored: Stored, values: Array, b: Array = None, x: Array = None, columns: int = 0
    ) -> None:
        backend, dtype, _, raises, _ = self._options
        if raises:
            backend.require_host_access("raise errors", "make the factor with errors='status'")
        plan = self.plan._for(stored.pattern)
        if plan is not self.plan:
            backend.require_host_access("change the pattern", "refactor before the capture")
            self._numeric = Numeric(plan, self._options)
        elif self._failure is INTERRUPTED:
            self._numeric.forget_failures()
        self._failure, self._rcond = INTERRUPTED, None
        self._numeric.run(values, b, x, columns)
        if raises and np.count_nonzero(status := to_host(self._numeric.status)):
            self._failure = diagnose(stored, dtype, status)
            self._require_factor()
        self._failure = None

    def _status(self) -> Array:
        return self._numeric.status

    def _run(self, flow: Flow) -> None:
        self._numeric.run(None, flow.x, flow.y, flow.columns)

    def _by_world(self, figures: np.ndarray) -> Any:
        return float(figures[0]) if self._options.batch is None else figures
