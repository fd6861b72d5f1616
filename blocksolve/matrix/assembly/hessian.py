"""M + Jᵀ D J: sparse if all worlds share one sparse J, and dense if each has its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from blocksolve._runtime.memory import require_memory, require_tables
from blocksolve.analysis.assembly.tiles import BlockPattern
from blocksolve.analysis.assembly.union import count_terms, merge, product_terms
from blocksolve.analysis.indexing import MAX_INDEX, Gather, Indices, arange, group_by
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts, Source
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.assembly.operands import (
    Operand,
    Setting,
    Workspace,
    check_out_array,
    find_setting,
    read_integers,
    read_operand,
    read_out_matrix,
    values_of,
)
from blocksolve.matrix.assembly.sums import Tiled, as_pattern, join_fixed
from blocksolve.matrix.contacts import Jacobian, buffers_of, read_weights
from blocksolve.matrix.formats import adopt, set_fixed, workspace_of
from blocksolve.matrix.input.arrays import as_array
from blocksolve.matrix.input.indices import check_size
from blocksolve.matrix.operators import check_square, own_blocksize
from blocksolve.matrix.reading import Stored, is_matrix, memo_of, read_matrix

BYTES_PER_TERM = 28  # of index tables, if no two terms share a block


def hessian(M: Any, J: Any, d: Any, *, count: Any = None, out: Any = None) -> Any:
    """M + Jᵀ D J, which is exactly symmetric if M is.

    The result has M's type. It is batched if any input is, and on a GPU if any input is.

    Parameters
    ----------
    M : matrix
        `(n, n)`. Its `uplo` is honoured. Its `fixed` columns are left out of `J`, so that a contact
        cannot move what an `Assembler` fixed.
    J : sparse matrix, Jacobian, array or tuple
        One sparse pattern `(rows, n)` for all worlds. Or each world's own rows: a `Jacobian`, a
        dense stack `(batch, rows, n)`, or `(values, columns)`, each `(batch, rows, width)`, with a
        column of -1 as padding.
    d : array
        The diagonal of D, `([batch,] rows)`; or for cones of k rows its blocks,
        `([batch,] rows / k, k, k)`, whose symmetric parts are taken.
    count : array of int, optional
        `(batch,)`: the live rows of each world's own J, in whole cones. The rest of `J` and `d` may
        be anything. A `Jacobian` has its own.
    out : matrix or array, optional
        An earlier result, whose values are replaced. With a sparse `J`, the patterns of `M` and `J`
        must be the same as they were then.

    Returns
    -------
    CSR, BSR or array
        With a sparse `J`, a `BSR` if `M` is one and otherwise a `CSR`, sorted and with M's `uplo`.
        With each world's own, a dense stack `(batch, n, n)` with both triangles.

    Raises
    ------
    ValueError
        If a count or a live column is out of range. A GPU cannot tell the host, and fills that
        world with NaN instead.

    Examples
    --------
    >>> from scipy.sparse import csr_array, eye_array
    >>> hessian(eye_array(2), csr_array([[1.0, -1.0]]), [10.0]).to_scipy().toarray()
    array([[ 11., -10.],
           [-10.,  11.]])
    """
    mass = read_matrix(M)
    check_square(mass.pattern)
    if isinstance(J, Jacobian):
        if count is not None:
            raise ValueError("a Jacobian has its own count; pass it to bs.Jacobian")
        _check_columns(J.shape[1], mass)
        fixed = join_fixed(mass.fixed, None if J.fixed is None else J.fixed.tobytes())
        given = J.values if J.columns is None else (J.values, J.columns)
        return _dense_hessian(M, mass._replace(fixed=fixed), given, d, J.count, out, buffers_of(J))
    if not is_matrix(J):
        return _dense_hessian(M, mass, J, d, count, out)
    if count is not None:
        raise ValueError(
            "count goes with a dense J or (values, columns); switch a sparse J's row off with d = 0"
        )
    return _sparse_hessian(M, mass, J, d, out)


def _check_columns(n: int, mass: Stored) -> None:
    if n != mass.pattern.shape[0]:
        raise ValueError(f"J must have M's {mass.pattern.shape[0]} columns, not {n}")


def _sparse_hessian(M: Any, mass: Stored, J: Any, d: Any, out: Any) -> Any:
    """`mass` is `M`, read. The result owns the tables, so they last as long as its values."""
    jacobian = read_matrix(J)
    rows, n = jacobian.pattern.shape
    _check_columns(n, mass)
    weights, cone = read_weights(d, rows, mass.batch)
    operands = [values_of(mass, "M"), values_of(jacobian, "J"), weights]
    setting, patterns = find_setting(operands, mass.dtype), (mass.pattern, jacobian.pattern)

    def analyze() -> _Tables:
        return _Tables(patterns, cone, (memo_of(M), memo_of(J)), setting.backend)

    if out is None:
        tables = analyze()
        stored = Stored(tables.pattern, setting.empty(tables.pattern.values_shape), setting.batch)
        out = adopt(stored)
        workspace_of(out).keep(_Tables, lambda: tables)
    else:
        stored = read_out_matrix(out, "hessian")
        check_out_array(stored.values, stored.pattern.values_shape, setting, operands)
    workspace = workspace_of(out)
    with workspace.lock:
        tables = workspace.keep(_Tables, lambda: analyze().check(patterns, cone, stored.pattern))
        tables.check(patterns, cone, stored.pattern)
        tables.run(operands, setting, workspace, stored.values, mass.fixed)
        set_fixed(out, mass.fixed)
    return out


class _Tables:
    """The pattern of M + Jᵀ D J, and the tables that fill it on one back end."""

    def __init__(
        self,
        patterns: tuple[Pattern, Pattern],
        cone: int,
        memos: tuple[Memo, Memo],
        backend: Backend,
    ) -> None:
        backend.require_host_access("analyze the patterns", "pass an earlier result as out=")
        self._patterns = M, J = patterns
        size = self._size = own_blocksize(M)
        self._cone = cone
        self._M = Tiled(M, (size, size), M.uplo, backend, memos[0])
        self._J = Tiled(J, (cone, size), None, backend, memos[1])
        _check_terms(self._J.blocks)
        product, terms = product_terms(self._J.blocks, M.shape[0] // size, M.uplo)
        blocks, union = merge(self._M.blocks, product)
        in_blocks = M.format == "bsr" and M.block == (size, size)
        self.pattern = as_pattern(blocks, "bsr" if in_blocks else "csr", M.shape, size, M.uplo)
        self._union, self._terms = backend.upload((union, terms))

    def check(self, patterns: tuple[Pattern, Pattern], cone: int, result: Pattern) -> "_Tables":
        if patterns != self._patterns or cone != self._cone or result != self.pattern:
            raise ValueError(
                "out was made for other patterns of M and J, or other cones; when they change, "
                "call hessian without out="
            )
        return self

    def run(
        self,
        operands: list[Operand],
        setting: Setting,
        workspace: Workspace,
        values: Array,
        fixed: bytes | None,
    ) -> None:
        M = self._M.stage(operands[0], setting, workspace)
        J = self._J.stage(operands[1], setting, workspace)
        if fixed is not None:
            J = self._leave_out(fixed, J, setting._replace(batch=operands[1].batch), workspace)
        d = workspace.stage(operands[2], setting.backend, setting.dtype)
        kernels, out = setting.backend.assembly, setting.by_world(values)
        kernels.spread_blocks(self._union.origins, self._size**2, M, out)
        tables = self._terms, self._union.targets, self._size
        if self._cone == 1:
            kernels.add_products(*tables, J, d, out)
        else:
            kernels.add_cone_products(*tables, self._cone, J, d, out)

    def _leave_out(self, fixed: bytes, J: Source, own: Setting, workspace: Workspace) -> Source:
        """J's pieces with zeros in the fixed columns: a copy, unless it touches none of them."""
        backend = own.backend
        origins = workspace.keep(("free", fixed), lambda: backend.upload(self._free_slots(fixed)))
        if origins is None:
            return J
        pieces = workspace.keep(("free J", own), lambda: own.empty(origins.shape))
        backend.assembly.spread_blocks(origins, 1, J, own.by_world(pieces))
        return Source(pieces, origins.size if own.batch else 0)

    def _free_slots(self, fixed: bytes) -> Indices | None:
        left_out = np.frombuffer(fixed, np.bool_).reshape(-1, self._size)[self._J.blocks.columns]
        left_out = left_out.repeat(self._cone, axis=0)
        return np.where(left_out.ravel(), -1, arange(left_out.size)) if left_out.any() else None


def _check_terms(pieces: BlockPattern) -> None:
    terms, remedy = count_terms(pieces), "a dense J, or one with shorter rows"
    require_tables(BYTES_PER_TERM * terms, "the pattern of Jᵀ D J", remedy)
    if terms > MAX_INDEX:
        raise ValueError(f"Jᵀ D J has {terms:,} terms; the limit is {MAX_INDEX:,}. Try {remedy}")


def _dense_hessian(
    M: Any, mass: Stored, J: Any, d: Any, count: Any, out: Any, workspace: Workspace | None = None
) -> Array:
    """`mass` is `M`, read. Our own matrices keep the tables of this call, and its buffers.

    A `Jacobian` keeps those itself, in its `workspace`.
    """
    n = mass.pattern.shape[0]
    check_size(n, n * n)
    values, columns = _read_rows(J, n)
    rows, width = values.array.shape[-2:]
    matrix, (weights, cone) = values_of(mass, "M"), read_weights(d, rows, mass.batch)
    live = None if count is None else read_integers(count, (), "count")
    operands = [operand for operand in (matrix, values, columns, weights, live) if operand]
    setting = find_setting(operands, mass.dtype)
    backend = setting.backend
    if out is None:
        out = result = _new_stack(setting, n)
    else:
        result = check_out_array(out, (n, n), setting, operands)
    cells = _cells(mass.pattern, setting, memo_of(M))
    keep = memo_of(M).get if workspace is None else workspace.keep
    workspace = workspace or workspace_of(M)

    def floats(operand: Operand) -> Source:
        return workspace.stage(operand, backend, setting.dtype)

    def integers(operand: Operand | None) -> Source | None:
        return workspace.stage_integers(operand, backend)

    with workspace.lock:
        sources = floats(values), integers(columns), floats(weights), integers(live)
        contacts = Contacts(*sources, _fixed(mass, backend, keep), rows, width, n, cone)
        backend.assembly.dense_hessian(cells, floats(matrix), contacts, setting.by_world(result))
    return out


def _read_rows(J: Any, n: int) -> tuple[Operand, Operand | None]:
    if not isinstance(J, tuple):
        array = as_array(J, "J")
        if array.ndim not in (2, 3) or array.shape[-1] != n:
            raise ValueError(f"a dense J must have shape (batch, rows, {n}), not {array.shape}")
        return read_operand(array, array.shape[-2:], "J"), None
    if len(J) != 2:
        raise TypeError(
            f"a tuple J must be (values, columns), not {len(J)} items; "
            "wrap (data, indices, indptr) in bs.CSR, with its shape"
        )
    array = as_array(J[0], "J's values")
    if array.ndim not in (2, 3):
        raise ValueError(f"J's values must have shape (batch, rows, width), not {array.shape}")
    values = read_operand(array, array.shape[-2:], "J's values")
    return values, read_integers(J[1], array.shape[-2:], "columns")


def _new_stack(setting: Setting, n: int) -> Array:
    needed = setting.worlds * n * n * setting.dtype.itemsize
    require_memory(setting.backend.free_bytes, needed, "a dense result", "a sparse J")
    return setting.empty((n, n))


def _fixed(mass: Stored, backend: Backend, keep: Callable[..., Any]) -> Array | None:
    if (fixed := mass.fixed) is None:
        return None

    def build() -> Array | None:
        flags = np.frombuffer(fixed, np.uint8)
        return backend.upload(flags) if flags.any() else None

    return keep(("fixed", fixed, backend), build)


def _cells(pattern: Pattern, setting: Setting, memo: Memo) -> Gather | None:
    """The map from M's values to those of a dense matrix, unless they are those."""
    if pattern.format == "dense":
        return None

    def build() -> Gather:
        rows, columns, slots = pattern.whole_entries()
        start, order = group_by(rows * pattern.shape[0] + columns, pattern.shape[0] ** 2)
        return setting.backend.upload(Gather(start, slots[order]))

    return memo.get(("cells", pattern.uplo, setting.backend), build)
