"""A `ContactMatrix` on a back end, as iterative solvers and preconditioners read it."""

import numpy as np

from blocksolve.analysis.indexing import Gather, Indices, arange, owners
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.block_rows import BlockDiagonal, read_block_diagonal
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends import to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.iterative import Matvec, RowScaling
from blocksolve.errors import NonFiniteError, NotSymmetricError
from blocksolve.matrix.assembly.operands import Setting, Workspace
from blocksolve.matrix.contacts import ContactMatrix, mass_of, parts_on, setting_of
from blocksolve.matrix.input.arrays import BOOL, FLOAT64
from blocksolve.matrix.input.faults import allowed_gaps, find_non_finite, name_world
from blocksolve.matrix.input.staging import Buffers, Staging
from blocksolve.matrix.operators import product_rows
from blocksolve.matrix.reading import Stored, memo_of


class DiagonalBlocks:
    """The blocks of M + Jᵀ D J that start at the rows `first`, for one pattern of M."""

    def __init__(self, pattern: Pattern, first: Indices, setting: Setting, memo: Memo) -> None:
        backend, worlds = setting.backend, setting.worlds
        self.tables, self._gather, self._block_of_row = memo.get(
            (DiagonalBlocks, first.tobytes(), pattern.uplo, backend),
            lambda: backend.upload((*_gather_blocks(pattern, first), owners(first))),
        )
        self._backend = backend
        self._blocks = backend.empty((worlds, self._gather.start.size - 1), setting.dtype)
        self._work = backend.empty((worlds, pattern.shape[0]), setting.dtype)

    def compute(self, values: Array, contacts: Contacts) -> Array:
        """`(worlds, cells)`, from M's values in each world. The next call writes it again."""
        backend, blocks = self._backend, self._blocks
        backend.gather(self._gather, values, blocks, blocks.shape[0])
        backend.assembly.add_diagonal_blocks(
            self.tables, self._block_of_row, contacts, self._work, blocks
        )
        return blocks


def _gather_blocks(pattern: Pattern, first: Indices) -> tuple[BlockDiagonal, Gather]:
    """With a map even where M stores these very blocks, since they are added to."""
    tables, gather = read_block_diagonal(pattern, first)
    if gather is None:
        slots = (tables.source[:, None] + arange(pattern.block[0] ** 2)).ravel()
        gather = Gather(arange(len(slots) + 1), slots)
    return tables._replace(source=tables.start), gather


class ContactProduct:
    """The gated product with a `ContactMatrix`, and the weights of its rows."""

    _pattern: Pattern | None = None

    def __init__(self, setting: Setting) -> None:
        backend = self._backend = setting.backend
        self._setting, self._workspace, self._buffers = setting, Workspace(), Buffers(backend)
        self._widening = Staging(backend, FLOAT64)
        self._where = backend.empty((setting.worlds,), BOOL)

    def load(self, H: ContactMatrix) -> None:
        """Share its arrays, or copy those that kernels cannot read where they are."""
        mass, self._contacts = parts_on(H, self._setting, self._workspace)
        if mass.pattern != self._pattern:
            self._lay_out(mass.pattern, memo_of(H.M))
        self._values, self._wide_values = mass.values, self._widening.values(mass.values)

    def apply(self, matvec: Matvec) -> None:
        """The kernels of J can leave out worlds, but not columns, and cannot subtract from b.

        So but for the plain product with one column, the terms are summed in a buffer. For a
        residual that is in float64, since M x and Jᵀ D J x may each be far larger than it is.
        """
        (x, y, worlds, columns, gate, b), kernels = matvec, self._backend.iterative
        if not y.size:
            return
        if b is None and columns == 1:
            return self._multiply(self._values, matvec)
        dtype, values = (y.dtype, self._values) if b is None else (FLOAT64, self._wide_values)
        if x.dtype != dtype:
            x = self._buffer("x", y.shape, dtype)
            kernels.copy_systems(Matvec(matvec.x, x, worlds, columns, gate))
        sums = self._buffer("sums", y.shape, dtype)
        self._multiply(values, Matvec(x, sums, worlds, columns, gate))
        kernels.copy_systems(matvec._replace(x=sums))

    def scale_rows(self, scaling: RowScaling) -> None:
        """As for a diagonal matrix, since the other entries are never formed.

        So every row that may be a penalty row counts as one.
        """
        if scaling.weights.size:
            diagonal = self._diagonal.compute(self._values, self._contacts)
            self._backend.iterative.scale_rows(self._diagonal_rows, diagonal, scaling)

    def _lay_out(self, pattern: Pattern, memo: Memo) -> None:
        backend, n = self._backend, pattern.shape[0]
        backend.require_host_access("change the pattern", "solve once before the capture")
        self._pattern, self._rows = None, product_rows(pattern, False, backend, memo)
        self._diagonal = DiagonalBlocks(pattern, arange(n + 1), self._setting, memo)
        self._diagonal_rows = backend.upload(Product(arange(n + 1), arange(n), None, 1, n))
        self._pattern = pattern

    def _multiply(self, values: Array, matvec: Matvec) -> None:
        """A shut column of a world that has an open one may get anything."""
        backend, contacts = self._backend, self._contacts
        x, y, worlds, columns, gate, _ = matvec
        where = None if gate is None else self._where
        if gate is not None:
            backend.iterative.find_open_worlds(gate, where)
        backend.iterative.product(self._rows, values, matvec)
        shape = worlds, contacts.n, columns
        forces = self._buffer("forces", (worlds, contacts.rows, columns), y.dtype)
        backend.contacting.multiply(contacts, x.reshape(shape), forces, True, where)
        backend.contacting.multiply_transposed(contacts, forces, y.reshape(shape), True, where)

    def _buffer(self, role: str, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._buffers.get(role + dtype.char, shape, dtype)


@np.errstate(all="ignore")
def check_cones(H: ContactMatrix) -> None:
    """Raise NotSymmetricError for a live block of d. A world whose count is bad has none."""
    if H.d.ndim < 3 or not H.d.size:
        return
    d, rows = to_host(H.d).astype(np.float64), H.J.shape[0]
    cone, count = d.shape[-1], np.asarray(rows if H.J.count is None else to_host(H.J.count))
    count = np.where((count <= rows) & (count % cone == 0), count, 0)
    own, mirror = np.diagonal(d, axis1=-2, axis2=-1), d.swapaxes(-1, -2)
    gaps = allowed_gaps(d, mirror, own[..., None], own[..., None, :], setting_of(H).dtype)
    differs = abs(d - mirror) > gaps
    is_live = np.arange(0, rows, cone) < count[..., None]
    if len(bad := np.argwhere(differs.any(axis=(-1, -2)) & is_live)):
        where = f" in world {bad[0, 0]}" if bad.shape[1] > 1 else ""
        raise NotSymmetricError(
            f"block {bad[0, -1]} of d is not symmetric{where}; use gmres or bicgstab"
        )


def find_contact_fault(H: ContactMatrix, world: int) -> Exception | None:
    """The error for a world with an index that is out of range, or a number that is not finite."""
    _, dtype, batch = setting_of(H)
    try:
        whole = H.to_scipy(None if batch is None else world)
    except ValueError as bad_index:
        return bad_index
    is_finite = np.isfinite(whole.data).all()
    return None if is_finite else explain_non_finite(mass_of(H), dtype, batch, world)


def explain_non_finite(mass: Stored, dtype: DType, batch: int | None, world: int) -> Exception:
    """The error for a world whose sum is not finite: M's if it is at fault, or else J's and d's."""
    return find_non_finite(mass, dtype, world) or NonFiniteError(
        f"J or d holds a NaN or an infinity{name_world(batch, world)}, or their product "
        f"overflows {dtype}"
    )
