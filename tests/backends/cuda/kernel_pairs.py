"""Run one of the `Iterative` kernels on the CPU and on a GPU, from the same host arrays."""

import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cpu import CPU
from blocksolve.backends.cuda import open_backend
from tests.backends.cuda.checking import orders_of
from tests.oracles import assert_same_bits
from tests.targets import fetch

UNTOUCHED = -7e7


def on_both(target, run):
    """The arrays that `run(backend)` returns on the GPU, alike in all orders, and on the CPU."""
    first, *others = ([fetch(array) for array in run(open_backend(0))] for _ in orders_of(target))
    for other in others:
        for array, expected in zip(other, first, strict=True):
            assert_same_bits(array, expected)
    return first, list(run(CPU))


def put(backend, array):
    """A copy that a kernel may write."""
    return backend.upload(np.array(array, order="C"))


def some_gates(systems):
    """Powers of two, with every third system shut."""
    return np.resize([2.0, 0.0, 0.25], systems)


def block_matrix(rng, graph, size, dtype, worlds=2, symmetric=False):
    """A diagonally dominant batch, with a random block for each edge and node of `graph`."""
    graph = sp.csr_array(abs(graph) + abs(graph.T) + sp.eye_array(graph.shape[0]))
    graph.sort_indices()
    lengths = np.diff(graph.indptr)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    data = rng.uniform(-1, 1, (worlds, graph.nnz, size, size))
    if symmetric:
        data = (data + data[:, np.lexsort((rows, graph.indices))].swapaxes(2, 3)) / 2
    data[:, rows == graph.indices] += (1 + size * lengths[:, None, None]) * np.eye(size)
    return bs.BSR((data.astype(dtype), graph.indices, graph.indptr))


def chain(count):
    return sp.eye_array(count, k=1) if count > 1 else sp.eye_array(1)


def scattered(rng, count, edges):
    """A graph with `edges` random edges for each node."""
    ends = rng.integers(count, size=(2, int(edges * count)))
    return sp.coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count))


def dense_stack(A):
    return np.array([A.to_scipy(world).toarray() for world in range(A.batch)], np.float64)
