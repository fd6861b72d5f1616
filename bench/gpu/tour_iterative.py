"""The tour's Krylov solvers, preconditioners and quantized matrices."""

from functools import partial
from unittest import mock

import cupy
import cupyx.scipy.sparse
import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from bench import problems, solids
from bench.accuracy import int8_product_check, residual_check
from bench.gpu.workloads import Jobs
from blocksolve.matrix import quantized

# A few iterations launch all that many would, and the sanitizer makes each launch slow.
TOLERANCE, RESTART = 1e-3, 4
# Side by side, these make levels wide enough for a launch each, and enough of them for a graph.
CHAINS, CHAIN_ROWS = 530, 5


def jobs_in(dtype: type, tiny: bool) -> Jobs:
    shape, worlds = ((2, 2, 2), 1) if tiny else ((5, 4, 3), 2)
    flow = problems.euler(shape, cfl=1.0).astype(dtype)
    solid = problems.springs(*shape, stiffness=0.3).astype(dtype)
    blocks = solid.tobsr((3, 3))
    yield partial(solve, "gmres", "jacobi", flow, "int8", worlds, 1)
    yield partial(solve, "cg", "sgs", blocks, "int8", worlds, 2)
    yield partial(solve, "bicgstab", "ilu0", flow, None, worlds, 1)
    if not tiny:
        yield partial(cycle, dtype)
        yield partial(solve, "minres", "identity", solid, None, worlds, 1)
        yield partial(solve, "cg", "sgs", solid, None, worlds, 2)
        yield partial(solve, "cg", "jacobi", solid.tobsr((12, 12)), "int16", worlds, 2)
        yield partial(solve, "cg", "jacobi", solid.tobsr((4, 4)), "int8", worlds, 1)
        chains = sp.kron(problems.poisson(CHAIN_ROWS), sp.eye_array(CHAINS), format="csr")
        yield partial(solve, "gmres", "ilu0", chains.astype(dtype), None, worlds, 1)


def cycle(dtype: type) -> None:
    """Multigrid on int8 levels, its refactor, and the transposes of the other preconditioners."""
    beam, points = solids.cantilever(26, 1, 1)
    A = bs.CSR(beam.astype(dtype)).to("cuda")
    print("multigrid", A.dtype)
    P = bs.amg(bs.quantize(A), coordinates=points).refactor(A)
    b = beam @ problems.vectors(A.shape[0])
    residual_check(beam, b, TOLERANCE)(bs.cg(A, b.astype(dtype), M=P, rtol=TOLERANCE / 2).x)
    for make in bs.jacobi, bs.sgs:
        np.testing.assert_allclose((P := make(A)).T @ b, P @ b, atol=1e-3 * abs(P @ b).max())


def follow_edits(dtype: type) -> None:
    """A solver compares the indices of CuPy's own matrix with its copy, and reads new values."""
    A = problems.springs(2, 2, 2, stiffness=0.3).astype(dtype)
    print("edits", A.dtype)
    matrix, b = cupyx.scipy.sparse.csr_matrix(A), problems.vectors(A.shape[0], dtype=dtype)
    solver = bs.KrylovSolver(matrix, "cg", rtol=TOLERANCE)
    cupy.copyto(matrix.data, cupy.asarray(2 * A.data))
    residual_check(2 * A, b, TOLERANCE)(solver.solve(cupy.asarray(b)).x.get())


def solve(
    method: str, preconditioner: str, A: sp.sparray, storage: str | None, worlds: int, columns: int
) -> None:
    print(method, preconditioner, storage, A.dtype)
    kind = bs.BSR if A.format == "bsr" else bs.CSR
    matrix = kind((np.stack([A.data] * worlds), A.indices, A.indptr)).to("cuda")
    b = problems.vectors(worlds, A.shape[0], columns, dtype=A.dtype)
    on_gpu, side_by_side = cupy.asarray(b), np.hstack(list(b))
    if storage:
        with mock.patch.multiple(quantized, LEAST_BYTES=0, FEWEST_ROWS=0):  # or it would go unused
            matrix = bs.quantize(matrix, storage)
        int8_product_check(A, side_by_side)(np.hstack(list((matrix @ on_gpu).get())))
    M = getattr(bs, preconditioner)(matrix)
    options = {"restart": RESTART} if method == "gmres" else {}
    x, _ = getattr(bs, method)(matrix, on_gpu, M=M, rtol=TOLERANCE, **options)
    residual_check(A, side_by_side, TOLERANCE)(np.hstack(list(x.get())))
