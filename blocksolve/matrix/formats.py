"""The public matrix classes: how each is made from every form of input."""

from typing import Any

from blocksolve.analysis.conversion import compress, detect_blocksize
from blocksolve.analysis.pattern import Uplo
from blocksolve.backends.memo import Memo
from blocksolve.matrix.arrays import check_dtype
from blocksolve.matrix.compressed import Compressed
from blocksolve.matrix.indices import check_blocksize, check_shape
from blocksolve.matrix.reading import Stored, read_matrix, read_triple, with_uplo
from blocksolve.matrix.storage import converted


class CSR(Compressed):
    """A matrix in compressed sparse rows, or a batch of them with one pattern.

    Unsorted indices and duplicates, which add up, are accepted. Stored zeros stay in the pattern.
    The index arrays are copied. CSR input of a float type shares its `data`, in its own order;
    any other input is converted to sorted rows.

    Parameters
    ----------
    matrix : matrix or tuple
        Any matrix, or `(data, indices, indptr)` with `data` of shape `(nnz,)` or `(batch, nnz)`.
    shape : tuple of int, optional
        The shape of one world. A tuple with no shape is a square matrix.
    uplo : {"L", "U"}, optional
        The matrix is symmetric, and only this triangle is read.
    dtype : {float32, float64}, optional
        By default the input's; integers and booleans become float64.

    Examples
    --------
    >>> A = CSR(([4.0, 1.0, 3.0], [0, 0, 1], [0, 1, 3]), uplo="L")
    >>> A @ [1.0, 2.0]
    array([6., 7.])
    """

    def __init__(
        self, matrix: Any, shape: Any = None, *, uplo: Uplo = None, dtype: Any = None
    ) -> None:
        if isinstance(matrix, tuple):
            stored = with_uplo(read_triple(matrix, shape, "csr", 1), uplo)
        else:
            stored = _of_shape(read_matrix(matrix, uplo), shape)
        pattern, dtype = stored.pattern, stored.dtype if dtype is None else check_dtype(dtype)
        if pattern.format != "csr" or not pattern.takes_values:
            target = compress(pattern.read_entries(), pattern.shape, "csr", uplo=pattern.uplo)
            stored = converted(stored, *target, dtype)
        self._adopt(stored, dtype)


class BSR(Compressed):
    """A matrix in compressed rows of square blocks, or a batch of them with one pattern.

    It accepts, copies and shares what `CSR` does, with blocks in place of entries.

    Parameters
    ----------
    matrix : matrix or tuple
        Any matrix, or `(data, indices, indptr)` with `data` of shape `(blocks, b, b)` or
        `(batch, blocks, b, b)`.
    shape : tuple of int, optional
        The shape of one world, in scalar rows and columns.
    blocksize : int, optional
        By default the input's own, or else the largest size up to 8 whose blocks are 80% full.
    dtype : {float32, float64}, optional
        By default the input's; integers and booleans become float64.
    """

    def __init__(
        self, matrix: Any, shape: Any = None, *, blocksize: int | None = None, dtype: Any = None
    ) -> None:
        blocksize = None if blocksize is None else check_blocksize(blocksize)
        if isinstance(matrix, tuple):
            stored = read_triple(matrix, shape, "bsr", blocksize)
        else:
            stored = _of_shape(read_matrix(matrix), shape)
        pattern, dtype = stored.pattern, stored.dtype if dtype is None else check_dtype(dtype)
        if pattern.format != "bsr" or pattern.block != (blocksize or pattern.block[0],) * 2:
            entries, shape = pattern.whole_entries(), pattern.shape
            blocksize = blocksize or detect_blocksize(entries, shape)
            if shape[0] % blocksize or shape[1] % blocksize:
                raise ValueError(f"blocksize {blocksize} does not divide the shape {shape}")
            stored = converted(stored, *compress(entries, shape, "bsr", blocksize), dtype)
        self._adopt(stored, dtype)

    @property
    def blocksize(self) -> int:
        """The rows, and the columns, of a block."""
        return self._stored.pattern.block[0]


def adopt(stored: Stored, memo: Memo | None = None) -> Compressed:
    """A matrix of a pattern that we built, which needs no checking."""
    kind = BSR if stored.pattern.format == "bsr" else CSR
    return object.__new__(kind)._adopt(stored, stored.dtype, memo)


def _of_shape(stored: Stored, shape: Any) -> Stored:
    if shape is not None and check_shape(shape) != stored.pattern.shape:
        raise ValueError(f"shape is {shape}, but the matrix has shape {stored.pattern.shape}")
    return stored
