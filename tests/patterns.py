"""Symmetric patterns. Each is a CSR array of ones, with sorted rows and a full diagonal."""

import functools

import numpy as np
import scipy.sparse as sp

# Each dof's parent: a free torso and a waist, two legs on the waist, and two arms on the torso.
HUMANOID = [*range(-1, 14), 8, *range(15, 20), 5, 21, 22, 5, 24, 25]


def from_edges(n, rows, columns):
    i, j = np.r_[rows, columns, :n].astype(np.int32), np.r_[columns, rows, :n].astype(np.int32)
    pattern = sp.coo_array((np.ones(len(i)), (i, j)), shape=(n, n)).tocsr()
    pattern.data[:] = 1
    return pattern


def pattern_of(matrix):
    entries = sp.coo_array(matrix)
    return from_edges(entries.shape[0], entries.row, entries.col)


def diagonal(n):
    return from_edges(n, [], [])


def full(n):
    return pattern_of(np.ones((n, n)))


def chain(n):
    return from_edges(n, np.arange(n - 1), np.arange(1, n))


def band(n, width):
    return pattern_of(np.tri(n) - np.tri(n, k=-width - 1))


def arrow(n):
    """Row 0 is the hub."""
    return from_edges(n, np.zeros(n, int), np.arange(n))


def kinematic_tree(parents):
    """An inertia matrix: each dof is coupled to all of its ancestors."""
    pairs = []
    for dof, ancestor in enumerate(parents):
        while ancestor >= 0:
            pairs.append((dof, ancestor))
            ancestor = parents[ancestor]
    return from_edges(len(parents), *np.reshape(pairs, (-1, 2)).T)


def random_parents(n, rng):
    """A tree with long limbs, as robots have."""
    return [-1] + [dof - 1 if rng.random() < 0.7 else rng.integers(dof) for dof in range(1, n)]


def mesh(*sides, dofs=1):
    """A grid of quadrilaterals or hexahedra, with `dofs` rows for each node."""
    factors = [*map(chain, sides), full(dofs)]
    return pattern_of(functools.reduce(functools.partial(sp.kron, format="coo"), factors))


def cliques(leaves, width, separator):
    """`leaves` full blocks of `width` rows, each coupled to all of the last `separator` rows."""
    owner = np.r_[np.repeat(np.arange(leaves), width), np.full(separator, -1)]
    return pattern_of((owner[:, None] == owner) | (owner < 0))


def scattered(n, degree, rng):
    """A random graph with about `degree` neighbours for each row."""
    return from_edges(n, *rng.integers(n, size=(2, int(n * degree / 2))))


def side_by_side(*patterns):
    return pattern_of(sp.block_diag(patterns))


def renumbered(pattern, order):
    return pattern_of(pattern[order][:, order])


def shuffled(pattern, seed=0):
    return renumbered(pattern, np.random.default_rng(seed).permutation(pattern.shape[0]))
