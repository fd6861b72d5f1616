"""Our assembly of a cloth, and the dense Hessians of robots with their own contacts."""

from functools import partial

import cupy
import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import product_check
from bench.gpu.timing import poison, scales, time_graph
from bench.gpu.workloads import Jobs, Result, Sizes

# A humanoid's dofs, the rows of a dozen contacts, and the dofs between a foot and the floor.
DOFS, ROWS, WIDTH = 27, 48, 12
CHECKED_WORLDS = 16  # evenly spaced


def jobs(sizes: Sizes) -> Jobs:
    yield partial(assemble_cloth, 3 if sizes.tiny else 300)
    yield partial(add_contacts, sizes.worlds, padded=False)
    yield partial(add_contacts, sizes.worlds, padded=True)


def cloth(side: int, dtype: type) -> tuple[np.ndarray, np.ndarray, sp.csr_array]:
    """Triangles, their matrices, and the sum of those by SciPy."""
    corner = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    triangles = (corner + np.array([0, 1, side, 1, side + 1, side])).reshape(-1, 3)
    K = problems.vectors(len(triangles), 9, 9, dtype=dtype)
    rows = (3 * triangles[..., None] + np.arange(3)).reshape(-1, 9)
    places = np.repeat(rows, 9, axis=1).ravel(), np.tile(rows, 9).ravel()
    return triangles, K, sp.csr_array((K.ravel().astype(np.float64), places))


def contacts(worlds: int, n: int, dtype: type) -> tuple[np.ndarray, ...]:
    """Padded values and columns, the same rows dense, and their weights."""
    rng = np.random.default_rng(0)
    values = problems.vectors(worlds, ROWS, WIDTH, dtype=dtype)
    columns = rng.integers(n - WIDTH + 1, size=(worlds, ROWS, 1)) + np.arange(WIDTH)
    J = np.zeros((worlds, ROWS, n), dtype)
    np.put_along_axis(J, columns, values, axis=2)
    return values, columns.astype(np.int32), J, rng.random((worlds, ROWS)).astype(dtype)


def check_matrix(actual: np.ndarray | sp.sparray, expected: np.ndarray | sp.sparray) -> float:
    x = problems.vectors(actual.shape[1], dtype=actual.dtype)
    return product_check(sp.csr_array(expected), x)(actual @ x.astype(np.float64))


def assemble_cloth(side: int) -> Result:
    triangles, K, expected = cloth(side, np.float32)
    asm, factors = bs.Assembler(side * side, triangles, blocksize=3), scales(K.nbytes)
    inputs = [cupy.asarray(factor * K) for factor in factors]
    answers = [asm.assemble(given) for given in inputs]
    steps = [partial(asm.assemble, given, out=A) for given, A in zip(inputs, answers, strict=True)]
    timing = time_graph(steps, partial(poison, [A.data for A in answers]))
    pairs = zip(factors, answers, strict=True)
    return timing | {
        "work": "assemble",
        "solver": "blocksolve",
        "error": max(check_matrix(A.to_scipy(), factor * expected) for factor, A in pairs),
        "dtype": "float32",
        "bytes": K.nbytes + answers[0].data.nbytes,
        "flops": K.size,
    }


def add_contacts(worlds: int, padded: bool) -> Result:
    M = problems.dense_batch(worlds, DOFS, np.float32)
    values, columns, J, d = contacts(worlds, DOFS, np.float32)
    read = M.nbytes + d.nbytes + (values.nbytes + columns.nbytes if padded else J.nbytes)
    factors, steps, answers = scales(read), [], []
    for factor in factors:
        rows = (cupy.asarray(values), cupy.asarray(columns)) if padded else cupy.asarray(J)
        answers.append(cupy.empty(M.shape, M.dtype))
        inputs = cupy.asarray(factor * M), rows, cupy.asarray(factor * d)
        steps.append(partial(bs.hessian, *inputs, out=answers[-1]))
    timing = time_graph(steps, partial(poison, answers))
    some = slice(None, None, max(worlds // CHECKED_WORLDS, 1))
    expected = M[some] + np.einsum("wri,wr,wrj->wij", J[some], d[some], J[some], dtype=np.float64)
    error = max(
        check_matrix(sp.block_diag(H.get()[some]), sp.block_diag(factor * expected))
        for factor, H in zip(factors, answers, strict=True)
    )
    return timing | {
        "work": "hessian-padded" if padded else "hessian-dense",
        "solver": "blocksolve",
        "error": error,
        "dtype": "float32",
        "bytes": read + M.nbytes,
        "flops": worlds * ROWS * (WIDTH if padded else DOFS) ** 2,
    }
