"""Each preconditioner's operator, from its textbook definition on dense matrices."""

import numpy as np
import scipy.sparse as sp


def block_numbers(n, blocksize):
    """Each row's block, for a size or for offsets."""
    offsets = np.arange(0, n, blocksize) if np.ndim(blocksize) == 0 else blocksize
    return np.searchsorted(offsets, np.arange(n), side="right")


def split(A, blocksize):
    """The parts under, on and over the block diagonal."""
    block = block_numbers(len(A), blocksize)
    side = np.sign(block - block[:, None])
    return [np.where(side == sign, A, 0) for sign in (-1, 0, 1)]


def identity(A, blocksize):
    return np.eye(len(A))


def jacobi(A, blocksize):
    return np.linalg.inv(split(A, blocksize)[1])


def sgs(A, blocksize):
    L, D, U = split(A, blocksize)
    return np.linalg.inv(D + U) @ D @ np.linalg.inv(D + L)


def ilu0(A, blocksize):
    """Block Gaussian elimination, which drops each update to a block that was zero."""
    blocks = sp.bsr_array(A, blocksize=(blocksize, blocksize))
    blocks.data[:] = 1
    kept, A = blocks.toarray(), A.copy()
    for first in range(0, len(A), blocksize):
        pivot, rest = slice(first, first + blocksize), slice(first + blocksize, None)
        update = A[rest, pivot] @ np.linalg.solve(A[pivot, pivot], A[pivot, rest])
        A[rest, rest] -= kept[rest, rest] * update
    return sgs(A, blocksize)


FORMULAS = {"identity": identity, "jacobi": jacobi, "sgs": sgs, "ilu0": ilu0}
