"""M + Jᵀ diag(d) J as a dense stack, where each world has its own J."""

import contextlib
from typing import Any

import numpy as np

from blocksolve._memory import require_memory
from blocksolve.analysis.indexing import Gather, group_by
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends.assembly_protocol import Contacts, Source
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Array
from blocksolve.matrix.arrays import INT32, as_array
from blocksolve.matrix.compressed import Compressed
from blocksolve.matrix.indices import check_size
from blocksolve.matrix.operands import (
    Operand,
    Setting,
    Workspace,
    check_out_array,
    find_setting,
    read_operand,
    values_of,
)
from blocksolve.matrix.reading import Stored, memo_of

INT64 = np.dtype(np.int64)


def dense_hessian(M: Any, mass: Stored, J: Any, d: Any, count: Any, out: Any) -> Array:
    """`mass` is `M`, read. Our own matrices keep the tables and the buffers of this call."""
    n = mass.pattern.shape[0]
    check_size(n, n * n)
    values, columns = _read_rows(J, n)
    rows, width = values.array.shape[-2:]
    matrix, weights = values_of(mass, "M"), read_operand(d, (rows,), "d")
    live = None if count is None else _integers(read_operand(count, (), "count"))
    operands = [operand for operand in (matrix, values, columns, weights, live) if operand]
    setting = find_setting(operands, mass.dtype)
    backend = setting.backend
    if out is None:
        out = result = _new_stack(setting, n)
    else:
        result = check_out_array(out, (n, n), setting, operands)
    cells, fixed = _cells(mass.pattern, setting, memo_of(M)), _fixed(mass, setting, memo_of(M))
    ours = isinstance(M, Compressed)
    workspace = M._workspace if ours else Workspace()

    def floats(operand: Operand) -> Source:
        return workspace.source(operand, backend, setting.dtype)

    def integers(operand: Operand | None) -> Source | None:
        # Narrowing could wrap an index that is out of range into it.
        dtype = INT32 if operand and operand.array.dtype == INT32 else INT64
        return None if operand is None else workspace.source(operand, backend, dtype)

    with M._lock if ours else contextlib.nullcontext():
        sources = floats(values), integers(columns), floats(weights), integers(live)
        contacts = Contacts(*sources, fixed, rows, width, n)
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
    return values, _integers(read_operand(J[1], array.shape[-2:], "columns"))


def _integers(operand: Operand) -> Operand:
    if operand.array.size and operand.array.dtype.kind not in "iu":
        raise TypeError(f"{operand.name} must hold integers, not {operand.array.dtype}")
    return operand


def _new_stack(setting: Setting, n: int) -> Array:
    needed = setting.worlds * n * n * setting.dtype.itemsize
    require_memory(setting.backend.free_bytes, needed, "a dense result", "a sparse J")
    return setting.empty((n, n))


def _fixed(mass: Stored, setting: Setting, memo: Memo) -> Array | None:
    if (fixed := mass.fixed) is None:
        return None

    def build() -> Array | None:
        flags = np.frombuffer(fixed, np.uint8)
        return setting.backend.upload(flags) if flags.any() else None

    return memo.get(("fixed", fixed, setting.backend), build)


def _cells(pattern: Pattern, setting: Setting, memo: Memo) -> Gather | None:
    """The map from M's values to those of a dense matrix, unless they are those."""
    if pattern.format == "dense":
        return None

    def build() -> Gather:
        rows, columns, slots = pattern.whole_entries()
        start, order = group_by(rows * pattern.shape[0] + columns, pattern.shape[0] ** 2)
        return setting.backend.upload(Gather(start, slots[order]))

    return memo.get(("cells", pattern.uplo, setting.backend), build)
