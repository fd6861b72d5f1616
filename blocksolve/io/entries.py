"""What the readers share: the sizes that a header may declare, and a matrix from its entries."""

from typing import Any

import numpy as np
import scipy.sparse

from blocksolve._runtime.memory import require_tables
from blocksolve.matrix.input.indices import check_size

# At the peak of loading, an entry is held as a triple twice and in compressed rows once.
BYTES_PER_ENTRY = 44
# A row's pointer, in SciPy's copy and in ours.
BYTES_PER_ROW = 12

# The arrays of a file, dense or sparse, by name. The only array of a plain file has the name "".
Contents = dict[str, Any]

COMPLEX = "the values are complex, and blocksolve solves real systems only"


def check_declared(shape: tuple[int, ...], entries: int) -> None:
    """Refuse a matrix that is too large for memory, or for our indices."""
    what = f"a {' × '.join(f'{n:,}' for n in shape)} matrix of {entries:,} entries"
    check_bytes(what, BYTES_PER_ENTRY * entries + BYTES_PER_ROW * max(shape))
    check_size(max(shape), entries)


def check_bytes(what: str, needed: int) -> None:
    require_tables(needed, f"the header declares {what}, which", "a machine with more memory")


def expand_pointers(pointers: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    """The column of each entry in compressed columns of `size` rows, or the reverse. From 0."""
    counts = np.diff(pointers)
    if pointers[0] != 0 or pointers[-1] != len(indices) or (counts < 0).any():
        raise ValueError(
            f"the file is damaged: its pointers do not rise to its {len(indices):,} entries"
        )
    if ((indices < 0) | (indices >= size)).any():
        raise ValueError("the file is damaged: it has an index outside the matrix")
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def with_mirrors(triangle: Any, sign: int, general: str) -> Any:
    """The whole of a symmetric (+1) or skew (-1) COO. `general` is a format's word for neither."""
    rows, columns, values = triangle.row, triangle.col, triangle.data
    _refuse_stored_mirrors(rows, columns, triangle.shape[0], general)
    off = rows != columns
    if sign < 0 and values[~off].any():
        row = rows[~off & (values != 0)][0] + 1
        raise ValueError(f"the entry ({row}, {row}) of a skew-symmetric matrix must be zero")
    places = np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])
    values = np.concatenate([values, sign * values[off]])
    return scipy.sparse.coo_array((values, places), triangle.shape)


def _refuse_stored_mirrors(rows: np.ndarray, columns: np.ndarray, n: int, general: str) -> None:
    """Either triangle may hold an entry. If both do, some readers add them and others take one."""
    below, above = rows > columns, rows < columns
    if not (below.any() and above.any()):
        return
    both = np.intersect1d(
        rows[below].astype(np.int64) * n + columns[below],
        columns[above].astype(np.int64) * n + rows[above],
    )
    if len(both):
        i, j = (index + 1 for index in divmod(both[0], n))
        raise ValueError(
            f"the header says that one triangle is stored, but both ({i}, {j}) and ({j}, {i}) are, "
            f"which is ambiguous; if the file lists the whole matrix, call it {general!r}"
        )
