"""The functions that make preconditioners."""

from typing import Any

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.pattern import Uplo
from blocksolve.matrix.contacts import ContactMatrix, mass_of, refuse_uplo
from blocksolve.matrix.input.indices import as_indices, check_blocksize
from blocksolve.matrix.operators import check_square, own_blocksize
from blocksolve.matrix.quantized import Quantized, quantizer_of
from blocksolve.matrix.reading import Stored, read_matrix
from blocksolve.preconditioners.amg.modes import read_modes
from blocksolve.preconditioners.amg.preconditioner import Amg
from blocksolve.preconditioners.base import set_up
from blocksolve.preconditioners.jacobi import Identity, Jacobi
from blocksolve.preconditioners.sweeps import Ilu0, Sgs


def identity(
    A: Any, *, uplo: Uplo = None, device: str | None = None, errors: str = "raise"
) -> Identity:
    """The preconditioner that changes nothing, for code that always takes one.

    Parameters
    ----------
    A, uplo, device, errors
        As for `jacobi`. Only the size, the batch and the type of `A` matter.

    Returns
    -------
    Preconditioner
    """
    return set_up(Identity, A, _read(A, uplo), device, errors)


def jacobi(
    A: Any,
    blocksize: Any = None,
    *,
    uplo: Uplo = None,
    device: str | None = None,
    errors: str = "raise",
) -> Jacobi:
    """The inverses of a matrix's diagonal blocks, found with pivoting.

    Like a factor, the result is a snapshot with `solve`, `refactor` and `status`. It serves as `M=`
    in our solvers, and if unbatched in SciPy's and CuPy's.

    Parameters
    ----------
    A : matrix or ContactMatrix
        Square, single or batched. Of a quantized matrix, the exact diagonal blocks are used. A
        `ContactMatrix` has the block size of its M.
    blocksize : int or array of int, optional
        The rows of a block, of which the last may have fewer; or the offsets of the blocks, rising
        from 0 to `n`. By default the matrix's own, which is 1 for CSR.
    uplo : {"L", "U"}, optional
        The matrix is symmetric, and only this triangle is read.
    device : str, optional
        Where to compute. By default, where the values live.
    errors : {"raise", "status"}
        With "status", bad values never raise, and a world that failed solves to NaN.

    Returns
    -------
    Preconditioner

    Raises
    ------
    SingularMatrixError
        If a block is singular to working precision.
    NonFiniteError
        If a block holds a NaN or an infinity.
    ValueError
        If the count or a live column of a `ContactMatrix` is out of range.
    """
    stored = _read(A, uplo)
    n, own = stored.pattern.shape[0], own_blocksize(stored.pattern)
    first = _block_offsets(own if blocksize is None else blocksize, n)
    return set_up(Jacobi, A, stored, device, errors, first)


def sgs(A: Any, *, uplo: Uplo = None, device: str | None = None, errors: str = "raise") -> Sgs:
    """Symmetric Gauss-Seidel over the matrix's own blocks: a forward and a backward sweep.

    It is symmetric positive definite if `A` is, so it suits `cg`.

    Parameters
    ----------
    A, uplo, device, errors
        As for `jacobi`. A quantized matrix is swept in its quantized blocks.

    Returns
    -------
    Preconditioner
    """
    return set_up(Sgs, A, _read(A, uplo), device, errors)


def ilu0(A: Any, *, uplo: Uplo = None, device: str | None = None, errors: str = "raise") -> Ilu0:
    """The incomplete LU factor on the pattern of the matrix's own blocks, in their natural order.

    A pivot that is zero is replaced by one of its row's size. If zeros on the diagonal make that
    order a poor one, an unbatched scalar matrix has its rows exchanged by a matching instead.

    Parameters
    ----------
    A, uplo, device, errors
        As for `jacobi`. Of a quantized matrix, the exact values are factored.

    Returns
    -------
    Preconditioner
    """
    return set_up(Ilu0, A, _read(A, uplo), device, errors)


def amg(
    A: Any,
    *,
    coordinates: Any = None,
    near_null: Any = None,
    uplo: Uplo = None,
    device: str | None = None,
    errors: str = "raise",
) -> Amg:
    """Algebraic multigrid: a symmetric V-cycle of smoothed aggregation, for large meshes.

    `cg` then takes about as many iterations whatever the size of the mesh.

    Parameters
    ----------
    A : matrix
        Positive definite or semidefinite, single or batched. Of a matrix that is not symmetric, the
        symmetric part is used. A quantized matrix gives levels that are smoothed in its integers.
    coordinates : array, optional
        `([batch,] nodes, 2 or 3)`, for a solid whose rows are its nodes' displacements, node after
        node. They give the rigid-body modes, without which a solid converges slowly.
    near_null : array, optional
        `([batch,] n, k)`: other vectors that the matrix takes to nearly zero, away from its
        boundary. With neither, they are a constant for each variable of a node.
    uplo, device, errors
        As for `jacobi`.

    Returns
    -------
    Preconditioner
        It also has `levels`, and its `refactor` keeps the aggregates and takes new modes.

    Raises
    ------
    NotPositiveDefiniteError
        If a diagonal block is not positive definite, or a coarse level is indefinite.
    NonFiniteError
        If the matrix holds a NaN or an infinity.
    ValueError
        If `coordinates` or `near_null` has the wrong shape, or is not finite.
    """
    stored = _read(A, uplo)
    modes = read_modes(coordinates, near_null, stored.pattern.shape[0], stored.batch)
    return set_up(Amg, A, stored, device, errors, modes)


def _read(A: Any, uplo: Uplo) -> Stored:
    if isinstance(A, Quantized):
        if uplo is not None:
            raise ValueError("uplo is for a stored matrix; pass it to quantize")
        return quantizer_of(A).packing.diagonal
    if isinstance(A, ContactMatrix):
        refuse_uplo(uplo)
        return mass_of(A)
    stored = read_matrix(A, uplo)
    check_square(stored.pattern)
    return stored


def _block_offsets(blocksize: Any, n: int) -> Indices:
    if np.ndim(blocksize) == 0:
        return np.append(np.arange(0, n, check_blocksize(blocksize)), n).astype(np.int32)
    first = as_indices(blocksize, "blocksize")
    if not len(first) or first[0] != 0 or first[-1] != n or np.any(first[1:] <= first[:-1]):
        raise ValueError(f"the offsets of the blocks must rise from 0 to {n}, but are {first}")
    return first.astype(np.int32)
