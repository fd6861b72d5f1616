"""The two public objects of a direct solve. They share a file because each gives the other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.backends.cpu.direct.handle import Gate
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import (
    FULL,
    LOWER_HALF,
    TRANSPOSED,
    UPPER_HALF,
    Call,
    Sizes,
)
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.direct import cache
from blocksolve.direct.arguments import (
    Shift,
    are_apart,
    check_mask,
    read_shift,
    ready_arrays,
    with_shift,
)
from blocksolve.direct.diagnosis import diagnose, diagnose_condition, diagnose_handle
from blocksolve.direct.inverse import INTERRUPTED, Inverse, Transposed
from blocksolve.direct.kinds import Kind, check_kind
from blocksolve.direct.native import Handle
from blocksolve.direct.options import Options, check_options
from blocksolve.direct.plan import (
    Block,
    Blocks,
    PlanData,
    Request,
    make_plan,
    summary_table,
)
from blocksolve.direct.schur import Schur, read_jacobian
from blocksolve.direct.verdicts import Verdicts
from blocksolve.direct.workspace import Workspace, borrow
from blocksolve.matrix.input.arrays import made_ready
from blocksolve.matrix.input.sources import Source, if_unsorted
from blocksolve.matrix.input.staging import (
    Buffers,
    Staging,
    Vectors,
    keep_the_rest,
    overwrites_input,
)
from blocksolve.matrix.reading import Stored, read_like, read_update


def find_plan(request: Request, source: Source | None = None) -> "Plan":
    """The cached plan; or for a matrix that SciPy may yet sort, one on its data that notices."""

    def analyze() -> tuple[Plan, PlanData]:
        data = make_plan(request)
        return Plan(data), data

    plan = cache.lookup(request, analyze)
    return plan if if_unsorted(source) is None else Plan(plan._data, source)


def symbolic_of(plan: "Plan") -> Symbolic:
    return plan._data.symbolic


class Plan:
    """The blocks of a pattern, the order of their elimination and its cost. Made by `analyze`.

    A plan never changes, holds no values, and may be shared by any number of factors and threads.
    """

    __slots__ = ("_data", "_source")

    def __init__(self, data: PlanData, source: Source | None = None) -> None:
        self._data, self._source = data, source  # bare values follow the source's order

    @property
    def blocks(self) -> Sequence[Block]:
        """The connected components, by their first rows. Each has `kind`, `size` and `rows`."""
        return Blocks(self._data.symbolic)

    @property
    def block_of_row(self) -> Indices:
        """Each row's place in `blocks`."""
        return _read_only(self._data.symbolic.block_of_row)

    @property
    def perm(self) -> Indices:
        """The elimination order, as in `A[perm][:, perm]`. Pivoting may depart from it."""
        return _read_only(self._data.symbolic.perm)

    @property
    def nnz(self) -> int:
        """The lower factor's structural entries, with the diagonal and without padding."""
        return self._data.nnz

    @property
    def flops(self) -> int:
        """The cost of factoring one world: the sum of the squares of the column counts."""
        return self._data.flops

    def factor(
        self,
        A: Any,
        *,
        assume_a: str = "auto",
        device: str | None = None,
        errors: str = "raise",
        pivot_floor: float | None = None,
        refine: int = 10,
        keep: bool = True,
    ) -> "Factor":
        """Factor a matrix of this pattern.

        Parameters
        ----------
        A : matrix or array
            A bare array is values, in the stored order of the matrix that was analysed, with or
            without a batch axis. A matrix of another pattern is analysed with this plan's options.
        assume_a, device, errors, pivot_floor, refine, keep
            As for `blocksolve.factor`.

        Returns
        -------
        Factor
        """
        own = self._data.pattern
        stored = read_like(A, own, own.uplo, self._source)
        options = check_options(stored, device, errors)._replace(uplo=own.uplo)
        kind = check_kind(assume_a, pivot_floor, refine, options)
        fits = stored.pattern is own or stored.pattern == own
        plan = self if fits else find_plan(self._data.request._replace(pattern=stored.pattern))
        return Factor(plan, stored, options, kind, keep)

    def __str__(self) -> str:
        return f"{repr(self)[1:-1]}\n{summary_table(self._data.symbolic)}"

    def __repr__(self) -> str:
        pattern, ordering, _ = self._data.request
        size = f"{pattern.shape[0]:,} rows, {self.nnz:,} factor entries"
        return f"<Plan for {size}, ordering {ordering if isinstance(ordering, str) else 'given'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._data,)


class Factor(Inverse):
    """A snapshot of a matrix, factored. Made by `blocksolve.factor` or `Plan.factor`.

    `F @ b` and `F(b)` mean `F.solve(b)`. Unbatched, it is SciPy's `LinearOperator` for the inverse,
    so it serves as `M=` in SciPy's solvers. Calls from several threads take turns.
    """

    _rcond: np.ndarray | None = None  # kept only while the first values stand
    _source: Source | None = None  # whose order a bare array follows, if SciPy may yet sort it
    _schur: Schur | None = None
    _gate: Gate | None = None  # the lock, once native handles share it
    _keeps = True  # whether a factor outlives the call that makes it

    @functools.cached_property
    def _shift_staging(self) -> Staging:
        return Staging(self._options.backend, self._options.dtype)

    def __init__(
        self, plan: Plan, stored: Stored, options: Options, kind: Kind, keep: bool = True
    ) -> None:
        self._set_up(plan, options, kind.after_a_glance(plan._data, stored))
        self._take(stored, None)
        first = self._workspace
        self._factor(made_ready(options.backend, stored.values, options.dtype), None)
        if options.raises and self._workspace is first:
            self._check_condition(stored)
        if not keep:
            self._stop_keeping()

    @property
    def assume_a(self) -> str:
        """The kind of factor that this is now: "pos", "sym" or "gen"."""
        return self._workspace.factorization.name

    @property
    def plan(self) -> Plan:
        """The plan in use. A matrix with entries that it does not know replaces it."""
        return self._plan

    @property
    def nbytes(self) -> int:
        """The memory of the factor and its workspaces, without the tables that its plan shares."""
        workspace = self._workspace
        held = (
            workspace.factorization,
            workspace.value_map,
            self._staging,
            self._buffers,
            self._schur,
        )
        return sum(item.nbytes for item in held if item is not None)

    @property
    def failure(self) -> Array:
        """A `Failure` for each world: 0 if its factor and its last solution are good.

        It is an int32 array that is kept as `status` is, and that solves write too. Each block has
        a code, and a world shows its highest. A call rewrites those of the blocks that it chooses:
        a factorization clears a solve's code, but a solve never clears a factorization's.
        """
        return self._counts(self._expose().failure)

    @property
    def floored(self) -> Array:
        """How many pivots were floored or perturbed in each world. It is kept as `status` is."""
        return self._counts(self._expose().floored)

    @property
    def inertia(self) -> tuple[Any, Any]:
        """The numbers of positive and of negative eigenvalues: ints, or host arrays for a batch.

        If the matrix is singular or `pivot_floor` acted, they are the altered matrix's. A world
        that failed has `(0, 0)`. For "gen" this is a `ValueError`.
        """
        with self._lock:
            self._require_factor()
            negative = self._workspace.factorization.negative_eigenvalues()
            return self._by_world(self.shape[0] - negative, 0), self._by_world(negative, 0)

    def solve(
        self, b: Any, *, out: Any = None, where: Any = None, transpose: bool = False
    ) -> Array:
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
        transpose : bool
            Solve `Aᵀ x = b` instead, as `F.T @ b` does.

        Returns
        -------
        array
            `x`, in the matrix's type, where `b` lives. A world that failed is NaN.

        Raises
        ------
        SingularMatrixError
            If refinement cannot make `x` accurate. `b` is then untouched, even if it is `out`.
        NonFiniteError
            If `b` or `x` overflows the type. A NaN in `b` just gives NaN.

        Warns
        -----
        scipy.linalg.LinAlgWarning
            If `x` shows that the matrix is singular, or so ill-conditioned that `x` may have under
            two digits. With `errors="status"`, `failure` tells of all these instead.
        """
        return self._solve(b, out, where, TRANSPOSED if transpose else FULL, True)

    def half_solve(
        self, b: Any, *, transpose: bool = False, out: Any = None, where: Any = None
    ) -> Array:
        """`C⁻¹ b`, where a positive definite `A` is `C Cᵀ`.

        `C` is the Cholesky factor in the order `plan.perm`, with its rows and columns in the
        caller's numbering. Half a solve is not judged, and leaves `failure` as it is.

        Parameters
        ----------
        b, out, where
            As for `solve`.
        transpose : bool
            Give `C⁻ᵀ b` instead. Of white noise, that is a sample whose covariance is `A⁻¹`.

        Returns
        -------
        array

        Raises
        ------
        ValueError
            Unless `assume_a` is "pos".
        """
        return self._solve(b, out, where, UPPER_HALF if transpose else LOWER_HALF, False)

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
        return self._solve(x, None, None, FULL, False)

    def rmatvec(self, x: Any) -> Array:
        """The same for the transposed matrix.

        Parameters
        ----------
        x : array
            `(n,)` or `(n, k)`.

        Returns
        -------
        array
        """
        self._require_one_operator()
        return self._solve(x, None, None, TRANSPOSED, False)

    matmat = _matvec = _matmat = matvec
    rmatmat = _rmatvec = _rmatmat = rmatvec

    def refactor(
        self, A: Any, *, where: Any = None, shift: Any = None, replan: bool = False
    ) -> Self:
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
        shift : number or array, optional
            Factor `A + diag(shift)`. An array is `(n,)` or `(batch, n)`.
        replan : bool
            Plan the pivots of sparse "sym" and "gen" blocks anew, for the first finite world of
            these values. That is set-up, so it takes no mask, and earlier graphs are invalid. An
            unbatched factor that raises errors does it by itself when it must.

        Returns
        -------
        Factor
            This factor.
        """
        self._require_kept()
        if replan and where is not None:
            raise ValueError("replan=True factors everything anew; leave out the mask")
        with self._lock:
            is_plain = shift is None and not replan
            if is_plain and self._are_ready_values(A) and self._ready.takes_mask(where):
                self._factor(A, where)
            else:
                stored, mask = self._read(A), self._read_mask(where, "where")
                values, added = self._staging.values(stored.values), self._read_shift(shift)
                self._take(stored, mask, replan)
                self._workspace.admit_shift(added, mask)
                self._factor(values, mask, added)
        return self

    def factor_solve(
        self,
        A: Any,
        b: Any,
        *,
        out: Any = None,
        changed: Any = None,
        where: Any = None,
        shift: Any = None,
    ) -> Array:
        """`refactor(A)` and then `solve(b, out=out)`. Small blocks take one pass for both.

        Parameters
        ----------
        A, shift
            As for `refactor`.
        b, out
            As for `solve`.
        changed : array of bool, optional
            A mask for the factorization alone. What it leaves out is solved with its old factor.
        where : array of bool, optional
            A mask for both. What it leaves out keeps its factor, and its entries of `out`.

        Returns
        -------
        array
            `x`.
        """
        is_plain = changed is None and where is None and shift is None
        if is_plain and (x := self._ready.place_for(b, out)) is not None:
            with self._lock:
                if self._are_ready_values(A) and are_apart(A, x):
                    self._factor_solve(A, None, None, b, x, 1, None, b)
                    return x
        if changed is not None:
            self._require_kept()
        vectors = self._check_vectors(b, out)
        with self._lock:
            stored, solved = self._read(A), self._read_mask(where, "where")
            factored = self._in_both(self._read_mask(changed, "changed"), solved)
            values = self._staging.values(stored.values, vectors)
            added, (source, target) = self._read_shift(shift), self._stage(vectors)
            self._take(stored, factored)
            self._workspace.admit_shift(added, factored)
            keep_the_rest(vectors, target, out, solved)
            columns, given = vectors.columns, vectors.source
            self._factor_solve(values, factored, added, source, target, columns, solved, given)
            return self._staging.deliver(vectors, target)

    def schur(self, J: Any, *, out: Any = None) -> Array:
        """The dense matrix `J A⁻¹ Jᵀ`. Unless `assume_a` is "gen", it is exactly symmetric.

        Parameters
        ----------
        J : matrix or Jacobian
            Sparse or dense, `(m, n)` or `(batch, m, n)`. One with no batch serves every world. A
            `Jacobian`'s rows that are not live give zeros. A world whose count or live columns are
            out of range is NaN, or with `errors="raise"` a `ValueError`.
        out : array, optional
            Where to put the result: C-contiguous, of its exact shape and type.

        Returns
        -------
        array
            `(m, m)` or `(batch, m, m)`, in the matrix's type, where `J`'s values live. It is judged
            as a solve with a sum of the rows of `J` is.
        """
        jacobian = read_jacobian(J, self.shape[0], self._options.batch)
        with self._lock:
            self._require_factor()
            self._schur = self._schur or Schur(self.shape[0], self._options)
            return self._schur.compute(self._workspace.factorization, jacobian, out)

    def logdet(self) -> Any:
        """The logarithm of the determinant's absolute value; the altered one's if `floored > 0`.

        Returns
        -------
        float or ndarray
            For a batch, a float64 for each world, on the host. NaN where a world failed.
        """
        with self._lock:
            self._require_factor()
            return self._by_world(self._workspace.factorization.log_determinants(), np.nan)

    def rcond(self) -> Any:
        """An estimate of the reciprocal condition number, with the diagonal scaled to ones.

        Where `pivot_floor` acted, it is the altered matrix's. For "sym" and "gen" the matrix is
        equilibrated instead, and one whose pivots were replaced has 0.

        Returns
        -------
        float or ndarray
            Shaped as `logdet` is. Under the type's ε, solutions may have no correct digits.
        """
        with self._lock:
            self._require_factor()
            rcond, known = self._workspace.factorization.reciprocal_conditions(), self._rcond
            return self._by_world(rcond if known is None else np.fmin(rcond, known), np.nan)

    def native(self) -> Handle:
        """A handle through which Numba, C and C++ step with this factor. It keeps it alive.

        This is set-up, for a factor on the CPU that no other thread is using. The handle of a
        `ContactMatrix` reads the arrays of the one that was last factored.

        Returns
        -------
        Handle
        """
        if (device := self._options.backend.name) != "cpu":
            raise ValueError(f"native() needs a factor on the CPU; on {device}, capture a graph")
        with self._lock:
            if self._error is INTERRUPTED:
                self._raise_error()
            if self._gate is None:
                self._lock = self._gate = Gate(self._lock)
        with self._lock:
            return Handle(self, self._workspace, self._gate, self._own_values(), self._keeps)

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            self._catch_up()
            workspace = self._workspace
            state = workspace.value_map.pattern, workspace.factorization.dump(), self._keeps
            return self._plan, self._options, workspace.kind, *state, self._error, self._rcond

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        plan, options, kind, pattern, contents, keeps, error, self._rcond = state
        self._set_up(plan, options, kind)
        if not keeps:
            self._stop_keeping()
        self._follow(pattern, None)
        self._workspace.factorization.load(contents)
        self._error = INTERRUPTED if isinstance(error, RuntimeError) else error

    # Taking arguments in. From here on, the caller holds the lock, but for `_solve`.

    def _set_up(self, plan: Plan, options: Options, kind: Kind) -> None:
        super().__init__(plan._data.pattern.shape, options)
        self._plan, self._buffers = plan, Buffers(options.backend)
        self._ready = ready_arrays(self.shape[0], options)
        self._workspace, self._lease = borrow(plan._data, options, kind)

    def _stop_keeping(self) -> None:
        self._keeps, self._workspace.is_exposed = False, True
        self._workspace.factorization.stop_keeping()

    def _read(self, A: Any) -> Stored:
        _, dtype, batch, _, uplo = self._options
        return read_update(A, self._workspace.value_map.pattern, uplo, batch, dtype, self._source)

    def _own_values(self) -> Callable[[], Array] | None:
        """What stages a handle's values, if its calls are given none."""
        return None

    def _are_ready_values(self, A: Any) -> bool:
        pattern = self._workspace.value_map.pattern
        is_ready = pattern.takes_values and self._ready.takes_values(A, pattern.values_shape)
        if is_ready and self._source is not None:
            self._source.check_order(A)
        return is_ready and self._error is None

    def _read_mask(self, mask: Any, name: str) -> Array | None:
        if mask is None:
            return None
        blocks = self._workspace.plan.block_count
        return self._staging.mask(check_mask(mask, name, blocks, self._options), name)

    def _in_both(self, first: Array | None, second: Array | None) -> Array | None:
        if first is None or second is None:
            return second if first is None else first
        worlds, (finer, other) = (
            self._options.worlds,
            sorted((first, second), key=lambda m: -m.size),
        )
        sizes = Sizes(worlds, 0, 0, self._options.dtype, finer.size // max(worlds, 1))
        both = self._buffers.get("mask", (worlds, sizes.blocks), finer.dtype)
        call = Call(
            None, self._workspace.factorization.verdicts.failures, None, None, 0, None, other
        )
        self._options.backend.refining.choose(finer.reshape(both.shape), both, sizes, call)
        return both

    def _read_shift(self, shift: Any) -> Shift:
        if shift is None:
            return None
        return read_shift(shift, self.shape[0], self._options, self._shift_staging)

    def _stage(self, vectors: Vectors) -> tuple[Array, Array]:
        """What a solve reads and writes. If it may raise, it must not have overwritten `b`."""
        self._options.require_host_to_raise()
        source, target = self._staging.vectors(vectors, in_place=True)
        if self._options.raises and target is vectors.target and overwrites_input(vectors):
            target = self._buffers.get("x", target.shape, target.dtype)
        return source, target

    def _take(self, stored: Stored, mask: Array | None, replan: bool = False) -> None:
        """Get ready to factor this matrix. If that raises, the factor is as it was."""
        self._options.require_host_to_raise()
        if self._error is INTERRUPTED and mask is not None:
            raise RuntimeError("the last factorization was interrupted; refactor with no mask")
        self._follow(stored.pattern, mask)
        self._source = if_unsorted(stored.source)
        if replan:
            self._workspace.factorization.forget_pivots()
        if self._error is INTERRUPTED:
            self._workspace.factorization.verdicts.clear()

    def _follow(self, pattern: Pattern, mask: Array | None) -> None:
        if (workspace := self._workspace.follow(pattern, mask)) is not self._workspace:
            if not self._keeps:
                workspace.factorization.stop_keeping()
            # In one statement, so that no Ctrl-C leaves empty storage passing for a factor.
            self._plan, self._workspace, self._error = Plan(workspace.plan), workspace, INTERRUPTED

    # Computing.

    def _factor(
        self,
        values: Array,
        mask: Array | None,
        shift: Shift = None,
        b: Array = None,
        x: Array = None,
        columns: int = 0,
    ) -> bool:
        """Return as `Factorization.run` does."""
        workspace = self._workspace
        self._set_error(INTERRUPTED)
        merged = workspace.value_map.apply(values, mask, shift)
        sound = workspace.factorization.run(merged, b, x, columns, mask)
        if self._options.raises and not sound and workspace.factorization.verdicts.first_failed():
            given = Stored(workspace.value_map.pattern, values, self._options.batch)
            error = self._diagnose(stored := with_shift(given, shift), mask)
            if mask is None and (wider := workspace.kind.widened(error, stored)):
                del workspace, merged  # to make room
                self._widen(wider, given, shift)
                return self._workspace.factorization.run(None, b, x, columns)
            self._set_error(error)
            self._raise_error()
        self._set_error(None)
        return sound

    def _widen(self, kind: Kind, given: Stored, shift: Shift) -> None:
        """Start again with another kind, which counts as a new plan."""
        wider = Workspace(self._workspace.plan, self._options, kind)
        self._workspace.factorization.expire_handles()
        self._workspace, self._lease = wider, None
        self._follow(given.pattern, None)
        self._workspace.admit_shift(shift, None)
        self._factor(given.values, None, shift)
        if self._workspace is wider:
            self._check_condition(with_shift(given, shift))

    def _factor_solve(
        self,
        values: Array,
        factored: Array | None,
        shift: Shift,
        b: Array,
        x: Array,
        columns: int,
        solved: Array | None,
        given: Array,
    ) -> None:
        """`factored` and `solved` are the masks of the two halves."""
        if factored is solved and self._workspace.factorization.fuses:
            sound = self._factor(values, solved, shift, b, x, columns)
        else:
            self._factor(values, factored, shift)
            sound = self._workspace.factorization.run(None, b, x, columns, solved)
        if not sound:
            self._workspace.factorization.check_solve(solved, given, "b", warns=True)

    def _solve(self, b: Any, out: Any, where: Any, operation: int, warns: bool) -> Array:
        if (
            where is None
            and operation < LOWER_HALF
            and (x := self._ready.place_for(b, out)) is not None
        ):
            with self._lock:
                self._require_factor()
                factorization = self._workspace.factorization
                if not factorization.run(None, b, x, 1, None, operation):
                    factorization.check_solve(None, b, "b", warns)
            return x
        vectors = self._check_vectors(b, out)
        with self._lock:
            mask, factorization = self._read_mask(where, "where"), self._workspace.factorization
            self._require_factor()
            if operation >= LOWER_HALF and not factorization.has_halves:
                raise ValueError(
                    "half_solve needs a positive definite matrix, but this factor has "
                    f"assume_a={factorization.name!r}"
                )
            source, target = self._stage(vectors)
            keep_the_rest(vectors, target, out, mask)
            if not factorization.run(None, source, target, vectors.columns, mask, operation):
                factorization.check_solve(mask, vectors.source, "b", warns)
            return self._staging.deliver(vectors, target)

    def _run(self, matvec: Matvec, operation: int = FULL) -> None:
        factorization = self._workspace.factorization
        if not factorization.run(None, matvec.x, matvec.y, matvec.columns, None, operation):
            factorization.require_accuracy(None)

    def _run_transposed(self, matvec: Matvec) -> None:
        self._run(matvec, TRANSPOSED)

    # Reporting.

    def _set_error(self, error: Exception | None) -> None:
        """The state of a new factorization."""
        self._error, self._rcond = error, None
        if self._gate is not None:
            self._gate.note(is_finished=error is not INTERRUPTED)

    def _catch_up(self) -> None:
        """A native handle may have factored since the last call from Python."""
        if self._gate is not None and self._gate.has_news:
            self._set_error(diagnose_handle(self._workspace) if self._options.raises else None)

    def _require_factor(self) -> None:
        if self._gate is not None or self._error is not None or not self._keeps:
            self._require_kept()
            self._catch_up()
            self._raise_error()

    _raise_error = Inverse._require_factor

    def _require_kept(self) -> None:
        if not self._keeps:
            raise ValueError(
                "a factor made with keep=False offers only factor_solve, without changed="
            )

    def _diagnose(self, stored: Stored, mask: Array | None) -> Exception:
        return diagnose(self._workspace, stored, mask)

    def _check_condition(self, stored: Stored) -> None:
        """A new kind of factor does this once, while the values are at hand."""
        self._rcond = self._workspace.factorization.first_conditions(stored)
        if self._rcond is not None:
            self._error = diagnose_condition(self._workspace, stored, self._rcond)
            self._raise_error()

    def _status(self) -> Array:
        return self._expose().status

    def _expose(self) -> Verdicts:
        self._workspace.is_exposed = True
        return self._workspace.factorization.verdicts

    def _by_world(self, figures: np.ndarray, if_failed: float) -> Any:
        figures = np.where(self._workspace.factorization.verdicts.factored(), figures, if_failed)
        return figures[0].item() if self._options.batch is None else figures

    def _transpose(self) -> Inverse:
        workspace = self._workspace
        is_symmetric = workspace.factorization.is_symmetric and not workspace.kind.tuning.widens
        return self if is_symmetric else Transposed(self)

    _adjoint = _transpose


class Recipe(NamedTuple):
    """All that decides how bare values are factored, in any batch and on any device."""

    plan: PlanData
    pattern: Pattern
    source: Source | None
    kind: Kind
    reference: Any = None  # see `Factorization.reference`
    dtype: DType | None = None  # the one type that the reference serves

    def blank_factor(self, options: Options) -> Factor:
        """A factor that waits for its first values."""
        factor = Factor.__new__(Factor)
        factor._set_up(Plan(self.plan), options, self.kind)
        factor._follow(self.pattern, None)
        factor._workspace.factorization.adopt(self.reference)
        factor._source = self.source
        return factor


def recipe_of(model: Plan | Factor, kind: Kind) -> Recipe:
    """A plan's with this kind, or a factor's as it is now, with its own."""
    if isinstance(model, Plan):
        return Recipe(model._data, model._data.pattern, model._source, kind)
    with model._lock:
        model._require_factor()
        workspace = model._workspace
        pattern, reference = workspace.value_map.pattern, workspace.factorization.reference()
        kind = workspace.kind._replace(tuning=workspace.kind.tuning._replace(widens=False))
        dtype = None if reference is None else workspace.options.dtype
        return Recipe(workspace.plan, pattern, model._source, kind, reference, dtype)


def _read_only(indices: Indices) -> Indices:
    return np.frombuffer(indices.data.toreadonly(), indices.dtype)
