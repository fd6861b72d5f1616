"""Contacts that differ in every world: a `Jacobian`, and the `ContactMatrix` M + Jᵀ D J.

Both are views of the caller's arrays, which are read anew at every call.
"""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from blocksolve.analysis.graph.blocks import group_blocks
from blocksolve.analysis.indexing import arange
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.lower import read_lower
from blocksolve.analysis.symbolic.islands import find_bodies
from blocksolve.backends import to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.assembly import Contacts, Source
from blocksolve.backends.protocols.contacts import Islander
from blocksolve.backends.protocols.direct import Sizes
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.matrix.assembly.operands import (
    Operand,
    Setting,
    Workspace,
    find_setting,
    read_integers,
    read_operand,
    values_of,
)
from blocksolve.matrix.input.arrays import BOOL, INT32, as_array, check_out, float_type
from blocksolve.matrix.input.faults import name_world, read_world
from blocksolve.matrix.input.indices import check_count, check_size
from blocksolve.matrix.input.staging import (
    Buffers,
    Staging,
    check_vectors,
    check_world_mask,
    keep_the_rest,
    overlap,
)
from blocksolve.matrix.operators import check_square, product_rows
from blocksolve.matrix.reading import Checked, Live, Stored, memo_of, read_matrix


class _View(abc.ABC):
    """A matrix over the caller's arrays."""

    _setting: Setting

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def matvec(self, x: Any) -> Array: ...

    @property
    def batch(self) -> int | None:
        """The number of worlds, or None."""
        return self._setting.batch

    @property
    def dtype(self) -> DType:
        """The type that it computes in."""
        return self._setting.dtype

    @property
    def device(self) -> str:
        """Where it computes: on a GPU if any of its arrays is there."""
        return self._setting.backend.name

    def __matmul__(self, x: Any) -> Array:
        return self.matvec(x)

    def __repr__(self) -> str:
        (rows, columns), worlds = self.shape, f", {self.batch} worlds" * (self.batch is not None)
        return f"<{type(self).__name__} {rows}×{columns}, {self.dtype}{worlds}, on {self.device}>"


class Jacobian(_View):
    """The constraint rows of each world. It shares its arrays, so an engine rewrites them in place.

    An array with no batch axis serves every world.

    Parameters
    ----------
    values : array
        `([batch,] rows, width)`; or with no `columns`, dense: `([batch,] rows, n)`.
    columns : array of int, optional
        The column of each value, with -1 as padding. They may come in any order, and may repeat.
    n : int, optional
        The number of columns. It is needed with `columns`.
    count : array of int, optional
        `([batch,])`: how many rows are live. The others may hold anything.
    fixed : array of bool, optional
        `(n,)`: columns that are left out, such as `M.fixed`. It is copied.

    Examples
    --------
    >>> J = Jacobian([[1.0, -1.0]], [[0, 2]], n=3)
    >>> J @ [5.0, 6.0, 7.0]
    array([-2.])
    """

    _advice = (  # for a call that cannot take one
        "A Jacobian goes to bs.ContactMatrix(M, J, d), bs.hessian(M, J, d) and F.schur(J), and "
        "multiplies by matvec and rmatvec"
    )

    def __init__(
        self,
        values: Any,
        columns: Any = None,
        *,
        n: int | None = None,
        count: Any = None,
        fixed: Any = None,
    ) -> None:
        array = as_array(values, "values")
        if array.ndim not in (2, 3):
            raise ValueError(f"values must have shape ([batch,] rows, width), not {array.shape}")
        rows, width = array.shape[-2:]
        if n is None and columns is not None:
            raise ValueError("with columns, pass their number as n")
        n = width if n is None else check_count("n", n, 0)
        if columns is None and n != width:
            raise ValueError(
                f"with no columns, values must have shape (..., {n}), not {array.shape}"
            )
        check_size(max(n, rows), rows * width)
        self._values = read_operand(array, (rows, width), "values")
        self._columns = (
            None if columns is None else read_integers(columns, (rows, width), "columns")
        )
        self._count = None if count is None else read_integers(count, (), "count")
        self._shape, self._fixed = (rows, n), _read_fixed(fixed, n)
        self._setting = find_setting(self._operands(), float_type(array.dtype, "values"))
        self._products = _Products(self._setting)

    @property
    def values(self) -> Array:
        """The array that it reads."""
        return self._values.array

    @property
    def columns(self) -> Array | None:
        """Likewise, or None if it is dense."""
        return self._columns and self._columns.array

    @property
    def count(self) -> Array | None:
        """Likewise, or None if every row is live."""
        return self._count and self._count.array

    @property
    def fixed(self) -> np.ndarray | None:
        """The columns that are left out, as a read-only bool array, or None."""
        return None if self._fixed is None else np.frombuffer(self._fixed, BOOL)

    @property
    def shape(self) -> tuple[int, int]:
        """`(rows, n)`."""
        return self._shape

    def matvec(self, x: Any, out: Any = None, *, where: Any = None) -> Array:
        """`J x`, with zeros in the rows that are not live. `J @ x` is the same.

        Parameters
        ----------
        x : array
            `([batch,] n)` or `([batch,] n, k)`.
        out : array, optional
            Where to put the result.
        where : array of bool, optional
            `(batch,)`. The worlds that it leaves out keep their entries of `out`, or are zero.

        Returns
        -------
        array
            Where `x` lives. A world whose count or live columns are out of range is NaN.
        """

        def compute(x: Array, y: Array, mask: Array | None) -> None:
            contacts = rows_on(self, self._setting, self._products.workspace)
            self._setting.backend.contacting.multiply(contacts, x, y, False, mask)

        return self._products.run(compute, x, "x", out, where, self._shape, self._operands())

    def rmatvec(self, f: Any, out: Any = None, *, where: Any = None) -> Array:
        """`Jᵀ f`. The rows of `f` that are not live are not read.

        Parameters
        ----------
        f : array
            `([batch,] rows)` or `([batch,] rows, k)`.
        out, where
            As for `matvec`.

        Returns
        -------
        array
        """

        def compute(f: Array, y: Array, mask: Array | None) -> None:
            contacts = rows_on(self, self._setting, self._products.workspace)
            self._setting.backend.contacting.multiply_transposed(contacts, f, y, False, mask)

        shape = self._shape[1], self._shape[0]
        return self._products.run(compute, f, "f", out, where, shape, self._operands())

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Jacobian, n=self._shape[1], count=self.count, fixed=self.fixed)
        return make, (self.values, self.columns)

    def _operands(self) -> list[Operand]:
        return [operand for operand in (self._values, self._columns, self._count) if operand]


class ContactMatrix(_View):
    """`M + Jᵀ D J`, which is never formed. It shares the arrays of all three.

    `blocksolve.factor` factors each world by its own *islands*: the blocks of `M` that its live
    rows join. The result has M's type. It is batched if any input is, and on a GPU if any is.

    Parameters
    ----------
    M : matrix
        Symmetric positive definite, `(n, n)`. Its `uplo` is honoured.
    J : Jacobian
        It must leave out `M.fixed`.
    d : array
        `([batch,] rows)`; or for cones of k rows, `([batch,] rows / k, k, k)`. Then `J.count` is a
        multiple of k, and smaller cones are padded with zero rows.
    max_island : int
        The most dofs in an island that leaves M's pattern. A factor takes up to this many numbers
        for each dof. A larger island fails with `CAPACITY`, unless the factor raises errors: then
        its storage grows.

    Examples
    --------
    >>> from scipy.sparse import eye_array
    >>> H = ContactMatrix(eye_array(3), Jacobian([[1.0, -1.0]], [[0, 2]], n=3), [10.0])
    >>> H.islands()
    array([0, 1, 0], dtype=int32)
    """

    _advice = (
        "A ContactMatrix goes to bs.factor, bs.jacobi and the Krylov solvers. Otherwise use H.M, "
        "or form the matrix with bs.hessian(H.M, H.J, H.d) or H.to_scipy()"
    )

    def __init__(self, M: Any, J: Jacobian, d: Any, *, max_island: int = 256) -> None:
        if not isinstance(J, Jacobian):
            raise TypeError(f"J must be a bs.Jacobian, not {type(J).__name__}")
        mass = read_matrix(M)
        check_square(mass.pattern)
        if J.shape[1] != mass.pattern.shape[0]:
            raise ValueError(f"J must have M's {mass.pattern.shape[0]} columns, not {J.shape[1]}")
        held = np.frombuffer(mass.fixed or b"", BOOL)
        if held.any() and (J.fixed is None or (held & ~J.fixed).any()):
            raise ValueError(
                "J would move rows that M holds fixed; make it with bs.Jacobian(..., fixed=M.fixed)"
            )
        self._mass, self._J, self._memo = Live(M, mass), J, memo_of(M)
        self._d, self._cone = read_weights(d, J.shape[0], _batch_of(mass, J))
        self._max_island = check_count("max_island", max_island, 1)
        self._setting = find_setting(self._operands(mass), mass.dtype)
        self._products = _Products(self._setting)

    @property
    def M(self) -> Any:
        """The matrix that it reads."""
        return self._mass.given

    @property
    def J(self) -> Jacobian:
        """Likewise."""
        return self._J

    @property
    def d(self) -> Array:
        """Likewise."""
        return self._d.array

    @property
    def max_island(self) -> int:
        """The most dofs in an island that leaves M's pattern."""
        return self._max_island

    @property
    def shape(self) -> tuple[int, int]:
        """`(n, n)`."""
        return self._mass.stored.pattern.shape

    def matvec(self, x: Any, out: Any = None, *, where: Any = None) -> Array:
        """`M x + Jᵀ D J x`. `H @ x` is the same.

        Parameters
        ----------
        x, out, where
            As for `Jacobian.matvec`.

        Returns
        -------
        array
        """
        backend, workspace = self._setting.backend, self._products.workspace

        def compute(x: Array, y: Array, mask: Array | None) -> None:
            (worlds, _, columns), kernels = x.shape, backend.contacting
            mass, contacts = parts_on(self, self._setting, workspace)
            rows = product_rows(mass.pattern, False, backend, self._memo_for(mass))
            gate = workspace.gate(mask, columns, backend)
            backend.iterative.product(rows, mass.values, Matvec(x, y, worlds, columns, gate))
            forces = self._products.buffers.get("f", (worlds, contacts.rows, columns), x.dtype)
            kernels.multiply(contacts, x, forces, True, mask)
            kernels.multiply_transposed(contacts, forces, y, True, mask)

        operands = self._operands(self._mass.stored)
        return self._products.run(compute, x, "x", out, where, self.shape, operands)

    def islands(self, out: Any = None) -> Array:
        """For each dof, the first dof of its island.

        Parameters
        ----------
        out : array, optional
            Where to put the result.

        Returns
        -------
        array
            int32 `([batch,] n)`, on this matrix's device. A world whose count or live columns are
            out of range has -1.
        """
        setting, n, workspace = self._setting, self.shape[0], self._products.workspace
        backend, shape = setting.backend, setting.shape((n,))
        result = (
            backend.empty(shape, INT32) if out is None else check_out(out, shape, INT32, backend)
        )
        if any(overlap(operand.array, result) for operand in self._J._operands()):
            raise ValueError("out shares memory with J; pass another array")
        with workspace.lock:
            pattern, contacts = self._mass.read().pattern, rows_on(self._J, setting, workspace)
            if result.size:
                islander = workspace.keep(pattern, lambda: _make_islander(pattern, setting))
                islander.find(contacts._replace(cone=self._cone), result.reshape(-1, n))
        return result if out is None else out

    def to_scipy(self, world: int | None = None) -> sp.csr_array:
        """One world's matrix, formed on the host.

        Parameters
        ----------
        world : int, optional
            Which world. A batch needs it.

        Returns
        -------
        scipy.sparse.csr_array

        Raises
        ------
        ValueError
            If its count or a live column is out of range.
        """
        world, mass, k = _check_world(world, self._setting.batch), self._mass.read(), self._cone
        M = read_world(mass, mass.dtype, world or 0)
        M = M if mass.pattern.uplo is None else M + M.T - sp.diags_array(M.diagonal())
        J = read_live_rows(self._J, world, k)
        blocks = _of_world(self._d, world).reshape(-1, k, k)[: J.shape[0] // k].astype(np.float64)
        places = np.arange(len(blocks) + 1)
        D = sp.bsr_array((blocks, places[:-1], places), shape=(J.shape[0],) * 2)
        return sp.csr_array(M + J.T @ D @ J, dtype=mass.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(ContactMatrix, max_island=self._max_island), (
            self.M,
            self.J,
            self.d,
        )

    def _operands(self, mass: Stored) -> list[Operand]:
        return [values_of(mass, "M"), *self._J._operands(), self._d]

    def _memo_for(self, mass: Stored) -> Memo:
        """A SciPy matrix may change its pattern."""
        return self._memo if isinstance(self.M, Checked) else self._memo.within(mass.pattern)


def setting_of(matrix: Jacobian | ContactMatrix) -> Setting:
    return matrix._setting


def operands_of(matrix: Jacobian | ContactMatrix) -> list[Operand]:
    """The caller's arrays that it reads."""
    if isinstance(matrix, Jacobian):
        return matrix._operands()
    return matrix._operands(matrix._mass.stored)


def buffers_of(J: Jacobian) -> Workspace:
    return J._products.workspace


def mass_of(H: ContactMatrix) -> Stored:
    """M as it is now. It need not have H's batch."""
    return H._mass.read()


def rows_on(J: Jacobian, setting: Setting, workspace: Workspace) -> Contacts:
    """J as kernels take it. Arrays that they cannot read as they are go through the `workspace`."""
    backend, fixed = setting.backend, None
    if (flags := J._fixed) is not None:
        fixed = workspace.keep(flags, lambda: backend.upload(np.frombuffer(flags, np.uint8)))
    values = workspace.stage(J._values, backend, setting.dtype)
    columns, count = (workspace.stage_integers(each, backend) for each in (J._columns, J._count))
    rows, n = J.shape
    return Contacts(values, columns, None, count, fixed, rows, J.values.shape[-1], n)


def parts_on(H: ContactMatrix, setting: Setting, workspace: Workspace) -> tuple[Stored, Contacts]:
    """The same for H. M comes with values for each world."""
    backend, mass = setting.backend, mass_of(H)
    values = workspace.stage(values_of(mass, "M"), backend, setting.dtype)
    if mass.batch != setting.batch:
        key, nnz = ("each world's M", mass.pattern.nnz), mass.pattern.nnz
        origins, copies = workspace.keep(
            key, lambda: (backend.upload(arange(nnz)), setting.empty((nnz,)))
        )
        backend.assembly.spread_blocks(origins, 1, values, copies)
        values = Source(copies, nnz)
    d, J = workspace.stage(H._d, backend, setting.dtype), rows_on(H._J, setting, workspace)
    return mass._replace(values=values.values, batch=setting.batch), J._replace(d=d, cone=H._cone)


def refuse_uplo(uplo: Any) -> None:
    if uplo is not None:
        raise ValueError(
            "a ContactMatrix takes its uplo from M; make that with bs.CSR(M, uplo=...)"
        )


def read_weights(d: Any, rows: int, batch: int | None) -> tuple[Operand, int]:
    """`d`, and the rows of a cone."""
    array = as_array(d, "d")
    cone = array.shape[-1] if array.ndim > 2 else 1
    shape = (rows // max(cone, 1), cone, cone) if array.ndim > 2 else (rows,)
    if not cone or rows % cone or shape not in (array.shape, array.shape[1:]):
        lead = "" if batch is None else f"{batch}, "
        raise ValueError(
            f"for J's {rows} rows, d must have shape ({lead}{rows},), or for cones of k rows "
            f"({lead}{rows} / k, k, k), not {array.shape}"
        )
    return read_operand(array, shape, "d"), cone


def read_live_rows(J: Jacobian, world: int | None, cone: int = 1) -> sp.csr_array:
    """One world's, on the host. Indices that are out of range are a ValueError."""
    (rows, n), where = J.shape, name_world(None if world is None else 1, world or 0)
    count = rows if J._count is None else int(_of_world(J._count, world))
    if not 0 <= count <= rows or count % cone:
        whole = f", and a multiple of the {cone} rows of a cone" * (cone > 1)
        raise ValueError(
            f"count is {count}{where}, but must be from 0 to the {rows} rows of J{whole}"
        )
    values = _of_world(J._values, world)[:count].astype(np.float64)
    if J._columns is None:
        columns = np.where(values != 0, np.arange(n), -1)
    else:
        columns = _of_world(J._columns, world)[:count]
    if len(bad := np.argwhere((columns < -1) | (columns >= n))):
        raise ValueError(
            f"columns has {columns[*bad[0]]} in row {bad[0, 0]}{where}, but a column must be at "
            f"least 0 and below {n}, or -1 for padding"
        )
    row, place = np.nonzero(columns >= 0)
    if J.fixed is not None:
        is_free = ~J.fixed[columns[row, place]]
        row, place = row[is_free], place[is_free]
    return sp.csr_array((values[row, place], (row, columns[row, place])), shape=(count, n))


class _Products:
    """Brings one product's vectors and mask to the device, and its result back."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._staging = setting, Staging(setting.backend, setting.dtype)
        self.workspace, self.buffers = Workspace(), Buffers(setting.backend)

    def run(
        self,
        compute: Callable[[Array, Array, Array | None], None],
        given: Any,
        name: str,
        out: Any,
        where: Any,
        shape: tuple[int, int],
        operands: list[Operand],
    ) -> Array:
        (backend, dtype, batch), worlds = self._setting, self._setting.worlds
        vectors = check_vectors(given, out, name, shape, batch, dtype)
        for operand in () if out is None else operands:
            if overlap(operand.array, vectors.target):
                raise ValueError(f"out shares memory with {operand.name}; pass another array")
        with self.workspace.lock:
            mask = (
                None
                if where is None
                else self._staging.mask(check_world_mask(where, batch, backend))
            )
            x, y = self._staging.vectors(vectors, in_place=False)
            keep_the_rest(vectors, y, out, mask)
            if y.size:
                columns = vectors.columns
                compute(x.reshape(worlds, shape[1], columns), y.reshape(worlds, -1, columns), mask)
            return self._staging.deliver(vectors, y)


def _make_islander(pattern: Pattern, setting: Setting) -> Islander:
    backend = setting.backend
    backend.require_host_access("analyze M", "call islands before the capture")
    lower, _, block_of_row, rows, start = group_blocks(read_lower(pattern)[0], None)
    sizes = Sizes(setting.worlds, len(rows), 0, setting.dtype, len(start) - 1)
    return backend.contacting.islander(
        backend.upload(find_bodies(lower, rows, block_of_row)), sizes
    )


def _read_fixed(fixed: Any, n: int) -> bytes | None:
    if fixed is None:
        return None
    array = to_host(as_array(fixed, "fixed"))
    if array.dtype != BOOL or array.shape != (n,):
        raise ValueError(
            f"fixed must be a bool for each of the {n} columns, as M.fixed is, not {array.dtype} "
            f"of shape {array.shape}"
        )
    return array.tobytes()


def _batch_of(mass: Stored, J: Jacobian) -> int | None:
    return J.batch if mass.batch is None else mass.batch


def _check_world(world: Any, batch: int | None) -> int | None:
    if batch is None and world is None:
        return None
    if batch is None or world is None:
        raise ValueError("to_scipy takes a world if the matrix has a batch, and otherwise none")
    if not -batch <= operator.index(world) < batch:
        raise IndexError(f"there is no world {world} in a batch of {batch}")
    return operator.index(world) % batch


def _of_world(operand: Operand, world: int | None) -> np.ndarray:
    array = operand.array if operand.batch is None else operand.array[world : (world or 0) + 1]
    return to_host(array) if operand.batch is None else to_host(array)[0]
