"""Positive definite matrices with random values, and one for each family of kernels."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_solves

# The smallest example: S @ X = B.
S = np.array([[4.0, 1.0], [1.0, 3.0]])
B, X = np.array([1.0, 2.0]), np.array([1.0, 7.0]) / 11

_KERNEL_FAMILIES = {
    "diagonal": lambda: patterns.diagonal(11),
    "packed": lambda: patterns.full(10),
    "tree": lambda: patterns.kinematic_tree(patterns.HUMANOID),
    "supernodal": lambda: patterns.mesh(3, 4, 5, dofs=3),
    "large_dense": lambda: patterns.full(101),
}


def _mixed():
    small = [_KERNEL_FAMILIES[name]() for name in ("packed", "tree")]
    blocks = [*(make() for make in _KERNEL_FAMILIES.values()), *small, *[patterns.full(3)] * 5]
    return patterns.shuffled(patterns.side_by_side(*blocks))


FAMILIES = {**_KERNEL_FAMILIES, "mixed": _mixed}
SMALL_FAMILIES = ["diagonal", "packed", "tree"]
LARGE_FAMILIES = [name for name in FAMILIES if name not in SMALL_FAMILIES]


@dataclass(frozen=True)
class Problem:
    """A pattern with both triangles, and its values: `(nnz,)` or `(batch, nnz)`."""

    pattern: sp.csr_array
    values: np.ndarray

    @property
    def n(self):
        return self.pattern.shape[0]

    @property
    def matrix(self):
        """A `bs.CSR` that shares the values."""
        return bs.CSR((self.values, self.pattern.indices, self.pattern.indptr))

    @property
    def worlds(self):
        """Each world as a new SciPy matrix."""
        indices = self.pattern.indices, self.pattern.indptr
        return [
            sp.csr_array((values, *indices), shape=self.pattern.shape, copy=True)
            for values in np.atleast_2d(self.values)
        ]

    @property
    def scipy(self):
        (only,) = self.worlds
        return only

    @property
    def dense(self):
        """`(n, n)` or `(batch, n, n)`, in float64."""
        stack = np.array([world.toarray() for world in self.worlds], np.float64)
        return stack.reshape(*self.values.shape[:-1], self.n, self.n)

    def slot(self, row, column):
        """Where an entry is among the values."""
        start, stop = self.pattern.indptr[row : row + 2]
        return start + list(self.pattern.indices[start:stop]).index(column)

    def with_values(self, values):
        return replace(self, values=values)

    def rhs(self, columns=None, seed=1):
        shape = (*self.values.shape[:-1], self.n, *(() if columns is None else (columns,)))
        return np.random.default_rng(seed).standard_normal(shape).astype(self.values.dtype)

    def assert_solved(self, x, b):
        assert (x.shape, x.dtype) == (b.shape, self.values.dtype)
        assert x.shape[: self.values.ndim] == (*self.values.shape[:-1], self.n)
        if x.size:  # one matrix for all worlds, since SciPy takes longer to make one than to use it
            world = np.arange(len(np.atleast_2d(self.values)))[:, None]
            columns, size = (self.pattern.indices + self.n * world).ravel(), self.n * len(world)
            starts = np.append(0, self.pattern.indptr[1:] + self.pattern.nnz * world)
            A = sp.csr_array((self.values.flatten(), columns, starts), shape=(size, size))
            assert_solves(A, x.reshape(size, -1), b.reshape(size, -1), len(world))


def make_problem(pattern, dtype=np.float64, batch=None, seed=0):
    """Random values for a pattern, or for the name of a family.

    The diagonal barely dominates, so that updates are large enough to be missed if one is lost.
    """
    pattern = family_pattern(pattern) if isinstance(pattern, str) else pattern
    rng = np.random.default_rng(seed)
    n, worlds = pattern.shape[0], 1 if batch is None else batch
    rows, columns = np.repeat(np.arange(n), np.diff(pattern.indptr)), pattern.indices
    values = rng.uniform(-1, 0.5, (worlds, pattern.nnz)) * (rows != columns)
    values += values.take(np.lexsort((rows, columns)), axis=1)
    for world in values:
        world[rows == columns] = np.bincount(rows, abs(world), n) + rng.uniform(0.1, 0.5, n)
    units = rng.uniform(0.5, 2, (worlds, n))
    values *= units.take(rows, axis=1) * units.take(columns, axis=1)
    values = values.astype(dtype, order="C")
    return Problem(pattern, values[0] if batch is None else values)


@functools.cache
def family_pattern(name):
    return FAMILIES[name]()


def laplacian(pattern, rng, decades=6):
    """A singular matrix: a graph Laplacian whose weights span `decades`."""
    weights = sp.tril(pattern, -1, format="csr")
    weights.data = 10 ** rng.uniform(-decades / 2, decades / 2, weights.nnz)
    weights = weights + weights.T
    return sp.csr_array(sp.diags_array(weights.sum(axis=1)) - weights)


def truss(sides, rng, pinned=()):
    """The stiffness of a jittered 3-D grid of springs. With under three pins it is singular."""
    points = np.indices(sides).reshape(3, -1).T + rng.uniform(-0.2, 0.2, (np.prod(sides), 3))
    springs = sp.tril(patterns.mesh(*sides), -1, format="coo")
    directions = points[springs.row] - points[springs.col]
    dofs = 3 * np.c_[springs.row, springs.col].repeat(3, axis=1) + [0, 1, 2, 0, 1, 2]
    starts = np.arange(0, dofs.size + 1, 6)
    stretch = sp.csr_array((np.c_[directions, -directions].ravel(), dofs.ravel(), starts))
    stretch = stretch[:, np.flatnonzero(~np.isin(np.arange(points.size) // 3, pinned))]
    return sp.csr_array(stretch.T @ stretch)


def random_entries(shape, rng, dtype=np.float64, density=0.5):
    """A dense array with no structure, in which some entries are zero."""
    return np.where(rng.random(shape) < density, rng.standard_normal(shape), 0).astype(dtype)
