"""The functions that start a direct solve."""

from typing import Any

from blocksolve.analysis.pattern import Uplo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.contacts import ContactFactor, read_mass
from blocksolve.direct.factor import Factor, Plan, find_plan
from blocksolve.direct.kinds import check_kind
from blocksolve.direct.options import check_options
from blocksolve.direct.plan import check_request
from blocksolve.matrix.contacts import ContactMatrix, setting_of
from blocksolve.matrix.input.arrays import as_array, count_columns
from blocksolve.matrix.reading import read_matrix


def analyze(A: Any, *, uplo: Uplo = None, ordering: Any = "auto", method: str = "auto") -> Plan:
    """Split a square pattern into blocks, and plan their factorization.

    No value is read, and an entry counts for its mirror too. Recent patterns' plans are cached.

    Parameters
    ----------
    A : matrix
        A `CSR` or `BSR`, a SciPy or CuPy sparse matrix, or a dense `(n, n)` or `(batch, n, n)`.
    uplo : {"L", "U"}, optional
        Read only this triangle of a symmetric matrix. By default the whole matrix is read.
    ordering : {"auto", "natural", "rcm", "amd", "metis"} or array of int
        The order of elimination. "auto" finds a kinematic tree's fill-free order, and otherwise
        takes AMD's, or METIS's where AMD's fill is high.
    method : {"auto", "dense", "sparse"}
        How to factor the blocks of more than one row. "auto" chooses for each.

    Returns
    -------
    Plan
    """
    stored = read_matrix(A, uplo)
    return find_plan(check_request(stored.pattern, ordering, method), stored.source)


def factor(
    A: Any,
    *,
    uplo: Uplo = None,
    ordering: Any = "auto",
    method: str = "auto",
    assume_a: str = "auto",
    device: str | None = None,
    errors: str = "raise",
    pivot_floor: float | None = None,
    refine: int = 10,
    keep: bool = True,
) -> Factor:
    """Factor a square matrix, or a batch of them.

    Parameters
    ----------
    A, uplo, ordering, method
        As for `analyze`. `A` may also be a `ContactMatrix`, which is definite, and whose plan is
        that of its `M`.
    assume_a : {"auto", "pos", "sym", "gen"}
        "pos" is Cholesky, for a positive definite matrix: a pivot fails unless it exceeds
        `4ε·|A[r, r]|`. "sym" is a pivoted LDLᵀ, for one that may be indefinite, as a constraint
        system is. "gen" is LU, for any matrix. "auto" takes the first of these that suits the
        values, and a later one when new values need it. With a batch, `errors="status"` or
        `pivot_floor`, it means "pos".
    device : {"cpu", "cuda", "cuda:N", "auto"}, optional
        Where to compute. By default, where the values live.
    errors : {"raise", "status"}
        With "status", bad values never raise or warn: see `Factor.failure`.
    pivot_floor : float, optional
        For "pos": a pivot under `pivot_floor·A[r, r]` becomes that instead of failing, and if it
        was not positive, the rest of its column is zeroed. `Factor.floored` counts these.
        `4 * np.finfo(dtype).eps` alters only the pivots that would fail.
    refine : int
        For "sym" and "gen": the most steps of refinement in a solve.
    keep : bool
        If false, the factor offers only `factor_solve`. Small definite blocks are then never
        written to memory, which makes a large batch faster.

    Returns
    -------
    Factor

    Raises
    ------
    NotPositiveDefiniteError, SingularMatrixError, NotSymmetricError, NonFiniteError
        For the first world that fails.
    MemoryError
        If the factor would not fit.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        If the pivots pass, but the matrix is singular to working precision.

    Examples
    --------
    >>> factor([[4.0, 2.0], [2.0, 5.0]]).solve([8.0, 12.0])
    array([1., 2.])
    """
    options = uplo, ordering, method, assume_a, device, errors, pivot_floor, refine
    return _factor(A, None, *options, keep)


def solve(
    A: Any,
    b: Any,
    *,
    uplo: Uplo = None,
    ordering: Any = "auto",
    method: str = "auto",
    assume_a: str = "auto",
    device: str | None = None,
    errors: str = "raise",
    pivot_floor: float | None = None,
    refine: int = 10,
) -> Array:
    """Solve `A x = b` once: `factor(A, ...).solve(b)`.

    Parameters
    ----------
    A, uplo, ordering, method, assume_a, device, errors, pivot_floor, refine
        As for `factor`.
    b : array
        `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.

    Returns
    -------
    array
        `x`, shaped as `b` and where it lives, in the matrix's type.
    """
    options = uplo, ordering, method, assume_a, device, errors, pivot_floor, refine
    return _factor(A, as_array(b, "b"), *options).solve(b)


def _factor(
    A: Any,
    b: Array | None,
    uplo: Uplo,
    ordering: Any,
    method: str,
    assume_a: str,
    device: str | None,
    errors: str,
    pivot_floor: float | None,
    refine: int,
    keep: bool = True,
) -> Factor:
    """Any `b` is checked before the work starts."""
    if has_contacts := isinstance(A, ContactMatrix):
        stored, setting = read_mass(A, uplo, assume_a), setting_of(A)
        options = check_options(
            stored._replace(batch=setting.batch), device, errors, setting.backend
        )
    else:
        stored = read_matrix(A, uplo)
        options = check_options(stored, device, errors)
    if b is not None:
        count_columns(b, options.batch, stored.pattern.shape[0], "b")
    kind = check_kind(assume_a, pivot_floor, refine, options)
    plan = find_plan(check_request(stored.pattern, ordering, method))
    return (
        ContactFactor(plan, A, options, kind, keep)
        if has_contacts
        else Factor(plan, stored, options, kind, keep)
    )
