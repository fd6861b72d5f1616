"""The factor of a matrix, and the solves with it."""

from typing import Any, Self

import numpy as np

from blocksolve.backends import backend_of, transfer
from blocksolve.backends.protocol import Array
from blocksolve.direct.condition import (
    check_condition,
    inertias,
    log_determinants,
    reciprocal_conditions,
)
from blocksolve.direct.inverse import Inverse
from blocksolve.direct.options import Options
from blocksolve.direct.plain import are_apart
from blocksolve.direct.plan import Plan
from blocksolve.direct.schur import Schur, read_jacobian
from blocksolve.direct.state import FactorState
from blocksolve.matrix.arrays import made_ready
from blocksolve.matrix.reading import Stored
from blocksolve.matrix.staging import overwrites_input


class Factor(FactorState):
    """A snapshot of a matrix, factored. Made by `blocksolve.factor` or `Plan.factor`.

    `F @ b` and `F(b)` mean `F.solve(b)`. Unbatched, it is SciPy's `LinearOperator` for the inverse,
    so it serves as `M=` in SciPy's solvers. Calls from several threads take turns.
    """

    _schur: Schur | None = None

    def __init__(self, plan: Plan, stored: Stored, options: Options) -> None:
        probe = self._start(plan, options)
        self._factor(stored.pattern, made_ready(options.backend, stored.values, options.dtype))
        if options.raises:
            self._rcond = check_condition(self._numeric, stored, probe)

    @property
    def plan(self) -> Plan:
        """The plan in use. A matrix with entries that it does not know replaces it."""
        return self._numeric.plan

    @property
    def nbytes(self) -> int:
        """The memory of the factor and its workspaces, without the tables that its plan shares."""
        held = self._numeric, self._intake, self._staging, self._schur
        return sum(item.nbytes for item in held if item is not None)

    @property
    def floored(self) -> Array:
        """How many pivots were floored or perturbed in each world. It is kept as `status` is."""
        return self._counts(self._numeric.floored)

    @property
    def inertia(self) -> tuple[Any, Any]:
        """The numbers of positive and of negative eigenvalues: ints, or host arrays for a batch.

        Where `floored > 0` they are the altered matrix's. A world that failed has `(0, 0)`.
        """
        with self._lock:
            self._require_factor()
            positive, negative = inertias(self._numeric)
        return self._by_world(positive), self._by_world(negative)

    def solve(self, b: Any, *, out: Any = None, where: Any = None) -> Array:
        """Solve `A x = b`.

        Parameters
        ----------
        b : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        out : array, optional
            Where to put `x`: C-contiguous, of its exact shape and type. It may be `b`.
        where : array of bool, optional
            On the factor's device: `(batch,)` for worlds, `(batch, len(plan.blocks))` for single
            blocks, or `(len(plan.blocks),)` unbatched. What it leaves out keeps its entries of
            `out`, or is zero.

        Returns
        -------
        array
            `x`, in the matrix's type, where `b` lives. A world that failed is NaN.

        Raises
        ------
        SingularMatrixError
            If `assume_a="sym"` and refinement cannot make `x` accurate. `out` is then untouched.
        """
        if where is None and (x := self._plain.place_for(b, out)) is not None:
            with self._lock:
                self._require_factor()
                self._numeric.run(None, b, x, 1)
            return x
        vectors = self._check_vectors(b, out)
        with self._lock:
            mask = self._mask(where, "where")
            self._require_factor()
            if mask is None:
                return self._solve(vectors)
            source, target = self._staging.vectors(vectors, in_place=True)
            if out is None:
                backend_of(target).clear(target)
            elif target is not vectors.target:
                transfer(target, vectors.target)
            self._numeric.run(None, source, target, vectors.columns, mask)
            return self._staging.deliver(vectors, target)

    def refactor(self, A: Any, *, where: Any = None) -> Self:
        """Factor new values in place of the old, with no condition estimate.

        If this raises for the values, so does `solve`, until a `refactor` succeeds. Input of the
        wrong shape or type leaves the factor as it was.

        Parameters
        ----------
        A : matrix or array
            A bare array is values, in the stored order of the matrix that was last passed. A matrix
            with the plan's pattern, or part of it, reuses the plan, and one with new entries
            replaces it. The batch, the size and the type never change.
        where : array of bool, optional
            As for `solve`. What it leaves out keeps its old factor. There can be no new entries.

        Returns
        -------
        Factor
            This factor.
        """
        with self._lock:
            if self._is_plain(A) and self._plain.takes_mask(where):
                self._compute(A, where)
            else:
                stored, mask = self._read(A), self._mask(where, "where")
                self._factor(stored.pattern, self._staging.values(stored.values), mask)
        return self

    def factor_solve(self, A: Any, b: Any, *, out: Any = None, changed: Any = None) -> Array:
        """`refactor(A, where=changed)` and then `solve(b, out=out)`.

        With no mask, small blocks take one pass for both.

        Parameters
        ----------
        A, changed
            As `A` and `where` are for `refactor`.
        b, out
            As for `solve`. Every world and block is solved.

        Returns
        -------
        array
            `x`.
        """
        options = self._options
        if changed is None and (x := self._plain.place_for(b, out)) is not None:
            with self._lock:
                if self._is_plain(A) and are_apart(A, x) and not (options.raises and b is x):
                    self._compute(A, None, b, x, 1)
                    return x
        vectors = self._check_vectors(b, out)
        with self._lock:
            stored, mask = self._read(A), self._mask(changed, "changed")
            values = self._staging.values(stored.values, vectors)
            source, target = self._staging.vectors(vectors, in_place=True)
            risks_b = options.raises and overwrites_input(vectors)  # an error must not cost it
            if risks_b or mask is not None or options.pivoting.indefinite:
                self._factor(stored.pattern, values, mask)
                self._numeric.run(None, source, target, vectors.columns)
            else:
                self._factor(stored.pattern, values, None, source, target, vectors.columns)
            return self._staging.deliver(vectors, target)

    def schur(self, J: Any, *, out: Any = None) -> Array:
        """The dense, exactly symmetric matrix `J A⁻¹ Jᵀ`.

        Parameters
        ----------
        J : matrix
            Sparse or dense, `(m, n)` or `(batch, m, n)`. One with no batch serves every world.
        out : array, optional
            Where to put the result: C-contiguous, of its exact shape and type.

        Returns
        -------
        array
            `(m, m)` or `(batch, m, m)`, in the matrix's type, where `J`'s values live.
        """
        jacobian = read_jacobian(J, self.shape[0], self._options.batch)
        with self._lock:
            self._require_factor()
            self._schur = self._schur or Schur(self._options)
            return self._schur.compute(self._numeric, jacobian, out)

    def logdet(self) -> Any:
        """The logarithm of the determinant's absolute value; the altered one's if `floored > 0`.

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

        An indefinite matrix is equilibrated instead. Where `floored > 0` it is the altered one's.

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

    def _by_world(self, figures: np.ndarray) -> Any:
        return figures[0].item() if self._options.batch is None else figures
