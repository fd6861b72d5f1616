"""The tour's assembler, sums, Hessians and islands."""

from functools import partial

import cupy
import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import product_check, solution_check
from bench.gpu.assembly import check_matrix, cloth, contacts
from bench.gpu.workloads import Jobs

# Four nodes a side give 48 rows, which take three tiles of a dense Hessian.
SIDE, WORLDS = 4, 2


def jobs_in(dtype: type) -> Jobs:
    yield partial(assemble, dtype)
    yield partial(add_contacts, dtype)
    yield partial(solve_islands, dtype)
    yield partial(couple_rows, dtype)
    yield partial(project, dtype)


def assemble(dtype: type) -> None:
    print("assemble", np.dtype(dtype))
    triangles, K, expected = cloth(SIDE, dtype)
    asm = bs.Assembler(SIDE**2, [triangles[:5], triangles[5:]], blocksize=3, fixed=[0])
    parts = [cupy.asarray(K[:5]), cupy.asarray(np.stack([K[5:]] * WORLDS))]
    A = asm.assemble(parts, diagonal=np.ones(3 * SIDE**2))
    expected = sp.block_diag([sp.coo_array((3, 3)), expected[3:, 3:]]) + sp.eye_array(A.shape[0])
    check_matrix(A.to_scipy(WORLDS - 1), expected)
    other = problems.poisson(A.shape[0]).astype(dtype)
    check_matrix((A + other).to_scipy(WORLDS - 1), expected + other)


def add_contacts(dtype: type) -> None:
    print("hessian", np.dtype(dtype))
    M = cloth(SIDE, dtype)[2]
    mass = bs.BSR(M, blocksize=3, dtype=dtype).to("cuda")
    values, columns, J, d = contacts(WORLDS, M.shape[0], dtype)
    expected = M + np.einsum("ri,r,rj->ij", J[-1], d[-1], J[-1], dtype=np.float64)
    check_matrix(bs.hessian(mass, sp.csr_array(J[-1]), d).to_scipy(WORLDS - 1), expected)
    for rows in J, (values, columns):
        check_matrix(bs.hessian(mass, rows, d, count=[1, J.shape[1]]).get()[-1], expected)


def solve_islands(dtype: type) -> None:
    """Bodies of three dofs. Rows tie two, or 24, which outgrow shared memory; the last is alone."""
    print("islands", np.dtype(dtype))
    M = sp.csr_array(sp.block_diag([1 + np.eye(3)] * 25), dtype=dtype)
    columns = cupy.asarray(np.tile(3 * np.arange(23)[:, None] + np.arange(6), (WORLDS, 1, 1)))
    J = bs.Jacobian(problems.vectors(23, 6, dtype=dtype), columns, n=75, count=[1, 23])
    H, b = bs.ContactMatrix(M, J, np.ones(23, dtype)), problems.vectors(WORLDS, 75, dtype=dtype)
    x, product = bs.factor(H).solve(b), H @ b
    for world in range(WORLDS):
        solution_check(H.to_scipy(world), b[world])(x[world])
        product_check(H.to_scipy(world), b[world])(product[world])
    np.testing.assert_array_equal(H.islands().get()[:, -4], [69, 0])


def couple_rows(dtype: type) -> None:
    """One cone of two rows between two bodies, in each call that takes a Jacobian."""
    print("cones", np.dtype(dtype))
    M = sp.csr_array(sp.block_diag([1 + np.eye(3)] * 2), dtype=dtype)
    rows, d = problems.vectors(2, 6, dtype=dtype), np.array([[[2, 1], [1, 2]]], dtype)
    J, b = bs.Jacobian(cupy.asarray(rows)), problems.vectors(6, dtype=dtype)
    H, expected = bs.ContactMatrix(M, J, d), M + rows.T @ d[0] @ rows
    check_matrix(bs.hessian(bs.CSR(M).to("cuda"), sp.csr_array(rows), d).to_scipy(), expected)
    product_check(rows @ np.linalg.inv(expected) @ rows.T, b[:2])(
        bs.factor(H).schur(J).get() @ b[:2]
    )
    x = bs.cg(H, b, M=bs.jacobi(H, 6), rtol=float(np.finfo(dtype).eps) * 10).x
    solution_check(sp.csr_array(expected), b)(x)


def project(dtype: type) -> None:
    print("projection", np.dtype(dtype))
    element = cupy.asarray(np.array([[[1, 3], [3, 1]]], dtype))  # eigenvalues 4 and -2
    A = bs.Assembler(2, [[0, 1]]).assemble(element, project=True)
    check_matrix(A.to_scipy(), np.full((2, 2), 2.0))
