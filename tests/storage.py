"""One matrix, stored in each of the ways that callers store it.

Where the entries land depends on the pattern alone, so two matrices of one pattern stay alike.
"""

import numpy as np
import scipy.sparse as sp


def split_and_shuffled(A):
    """COO in no order, with every third entry stored as two halves."""
    A = sp.coo_array(A)
    copies = 1 + (np.arange(A.nnz) % 3 == 0)
    chosen = np.random.default_rng(0).permutation(np.repeat(np.arange(A.nnz), copies))
    data = (A.data / copies)[chosen].astype(A.dtype)
    return sp.coo_array((data, (A.row[chosen], A.col[chosen])), shape=A.shape)


def unsorted_csr(A):
    """CSR with unsorted rows and duplicates."""
    A = split_and_shuffled(A)
    order = np.argsort(A.row, kind="stable")
    indptr = np.searchsorted(A.row[order], np.arange(A.shape[0] + 1))
    return sp.csr_array((A.data[order], A.col[order], indptr), shape=A.shape)


def unsorted_bsr(A, blocksize=2):
    """BSR with unsorted rows and duplicate blocks."""
    A = sp.bsr_array(A, blocksize=(blocksize, blocksize))
    rows = np.repeat(np.arange(len(A.indptr) - 1), np.diff(A.indptr))
    chosen = np.random.default_rng(0).permutation(np.repeat(np.arange(len(rows)), 2))
    chosen = chosen[np.argsort(rows[chosen], kind="stable")]
    return sp.bsr_array((A.data[chosen] / 2, A.indices[chosen], 2 * A.indptr), shape=A.shape)


# The forms whose values have a stored order. They take a SciPy matrix of even sizes.
STORED_ORDERS = {
    "csr": sp.csr_array,
    "csc": sp.csc_array,
    "coo": split_and_shuffled,
    "bsr": lambda A: sp.bsr_array(A, blocksize=(2, 2)),
    "oblong bsr": lambda A: sp.bsr_array(A, blocksize=(2, 1)),
    "unsorted csr": unsorted_csr,
    "unsorted csc": lambda A: unsorted_csr(A.T).T,
    "unsorted bsr": unsorted_bsr,
    "dense": lambda A: A.toarray(),
}

FORMS = {
    **STORED_ORDERS,
    "lil": sp.lil_array,
    "dok": sp.dok_array,
    "dia": sp.dia_array,
    "csr_matrix": sp.csr_matrix,
    "coo_matrix": sp.coo_matrix,
    "fortran": lambda A: A.toarray(order="F"),
    "np.matrix": lambda A: A.toarray().view(np.matrix),
    "big-endian": lambda A: A.toarray().astype(A.dtype.newbyteorder(">")),
}


class Foreign:
    """Another library's array, which shows itself only through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
