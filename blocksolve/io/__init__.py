"""Matrices and right-hand sides from files. The readers are imported on first use."""

import os

from blocksolve.matrix.formats import CSR


def load(path: str | os.PathLike[str]) -> CSR:
    """Read a matrix from a file, whose format is told from its content and not from its name.

    Parameters
    ----------
    path : str or path-like
        Matrix Market, Harwell-Boeing or Rutherford-Boeing, lines of `i j value`, SciPy's `.npz`,
        NumPy's `.npy`, PETSc's binary format, or a MATLAB `.mat` such as the SuiteSparse
        collection's. It may be compressed with gzip, bzip2 or xz. Nothing is ever unpickled.

    Returns
    -------
    CSR
        The whole matrix, with sorted rows: a symmetric file is mirrored, duplicates add up, a
        pattern's entries are 1, and a vector is one column. The stored zeros of a sparse file
        stay in the pattern, and the zeros of a dense one do not.

    Raises
    ------
    ValueError
        If the file is malformed, cut short, ambiguous or in another format.
    TypeError
        If its values are complex.
    MemoryError
        If its header declares more than memory holds.
    OSError
        If it cannot be opened.
    """
    from blocksolve.io.files import read_csr

    return read_csr(path)
