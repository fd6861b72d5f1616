"""The factor of a matrix, and the solves with it."""

from typing import Any, Self

import numpy as np

from blocksolve.backends import backend_of, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.condition import (
    check_condition,
    inertias,
    log_determinants,
    reciprocal_conditions,
)
from blocksolve.direct.options import Options
from blocksolve.direct.plain import are_apart
from blocksolve.direct.plan import Plan
from blocksolve.direct.schur import Schur, read_jacobian
from blocksolve.direct.state import FactorState
from blocksolve.matrix.input.arrays import made_ready
from blocksolve.matrix.reading import Stored


class Factor(FactorState):
    """A snapshot of a matrix, factored. Made by `blocksolve.factor` or `Plan.factor`.

    `F @ b` and `F(b)` mean `F.solve(b)`. Unbatched, it is SciPy's `LinearOperator` for the inverse,
    so it serves as `M=` in SciPy's solvers. Calls from several threads take turns.
    """

    _schur: Schur | None = None

    def __init__(self, plan: Plan, stored: Stored, options: Options) -> None:
        probe = self._start(plan, options)
        self._factor(stored, made_ready(options.backend, stored.values, options.dtype))
        if options.raises:
            self._rcond = check_condition(self._numeric, stored, probe)

    @property
    def plan(self) -> Plan:
        """The plan in use. A matrix with entries that it does not know replaces it."""
        return self._numeric.plan

    @property
    def nbytes(self) -> int:
        """The memory of the factor and its workspaces, without the tables that its plan shares."""
        held = self._numeric, self._intake, self._staging, self._buffers, self._schur
        return sum(item.nbytes for item in held if item is not None)

    @property
    def failure(self) -> Array:
        """A `Failure` for each world: 0 if its factor and its last solution are good.

        It is an int32 array that is kept as `status` is, and that solves write too. Each block has
        a code, and a world shows its highest. A call rewrites those of the blocks that it chooses:
        a factorization clears a solve's code, but a solve never clears a factorization's.
        """
        return self._counts(self._numeric.failure)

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
        NonFiniteError
            If `b` or `x` overflows the type. A NaN in `b` just gives NaN.

        Warns
        -----
        scipy.linalg.LinAlgWarning
            If `x` shows that the matrix is singular, or so ill-conditioned that `x` may have under
            two digits. With `errors="status"`, `failure` tells of all these instead.
        """
        return self._solve_system(b, out, where, True)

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
                self._factor(stored, self._staging.values(stored.values), mask)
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
        if changed is None and (x := self._plain.place_for(b, out)) is not None:
            with self._lock:
                if self._is_plain(A) and are_apart(A, x):
                    if not self._compute(A, None, b, x, 1):
                        self._check(b)
                    return x
        vectors = self._check_vectors(b, out)
        with self._lock:
            stored, mask = self._read(A), self._mask(changed, "changed")
            values = self._staging.values(stored.values, vectors)
            source, target = self._stage(vectors)
            if mask is not None or self._options.pivoting.indefinite:
                self._factor(stored, values, mask)
                sound = self._numeric.run(None, source, target, vectors.columns)
            else:
                sound = self._factor(stored, values, None, source, target, vectors.columns)
            if not sound:
                self._check(vectors.source)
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
            `(m, m)` or `(batch, m, m)`, in the matrix's type, where `J`'s values live. The rows of
            `J` are judged as the columns of `b` are in `solve`.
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

    def matvec(self, x: Any) -> Array:
        """`solve`, under SciPy's name. With a batch it is a `ValueError`.

        It never warns, since this is how a factor serves as `M=`, where few digits are enough.

        Parameters
        ----------
        x : array
            `(n,)` or `(n, k)`.

        Returns
        -------
        array
        """
        self._require_one_operator()
        return self._solve_system(x, None, None, False)

    matmat = rmatvec = rmatmat = _matvec = _matmat = _rmatvec = _rmatmat = matvec

    def _solve_system(self, b: Any, out: Any, where: Any, warns: bool) -> Array:
        if where is None and (x := self._plain.place_for(b, out)) is not None:
            with self._lock:
                self._require_factor()
                if not self._numeric.run(None, b, x, 1):
                    self._check(b, None, warns)
            return x
        vectors = self._check_vectors(b, out)
        with self._lock:
            mask = self._mask(where, "where")
            self._require_factor()
            source, target = self._stage(vectors)
            if mask is not None and out is None:
                backend_of(target).clear(target)
            elif mask is not None and target is not vectors.target:
                transfer(target, vectors.target)
            if not self._numeric.run(None, source, target, vectors.columns, mask):
                self._check(vectors.source, mask, warns)
            return self._staging.deliver(vectors, target)

    def _transpose(self) -> Self:
        return self

    _adjoint = _transpose

    def _by_world(self, figures: np.ndarray) -> Any:
        return figures[0].item() if self._options.batch is None else figures
