"""Matrices that are not definite: any pattern with mixed signs, and mechanisms' KKT systems."""

import numpy as np
import scipy.sparse as sp

from tests.problems import make_problem


def make_indefinite(pattern, dtype=np.float64, batch=None, seed=0):
    """A `Problem` with a third of its diagonal negated. That still dominates: no pivot is tiny."""
    problem = make_problem(pattern, dtype, batch, seed)
    entries = problem.pattern.tocoo()
    chosen = np.random.default_rng(seed).random(problem.values.shape) < 1 / 3
    problem.values[chosen & (entries.row == entries.col)] *= -1
    return problem


def make_general(pattern, dtype=np.float64, batch=None, seed=0):
    """The same with no symmetry. The diagonal still dominates."""
    problem = make_indefinite(pattern, dtype, batch, seed)
    entries = problem.pattern.tocoo()
    shares = np.random.default_rng(seed).uniform(-1, 1, problem.values.shape).astype(dtype)
    return problem.with_values(np.where(entries.row == entries.col, 1, shares) * problem.values)


MAKERS = {"pos": make_problem, "sym": make_indefinite, "gen": make_general}


def kkt(M, J):
    """[[M, Jᵀ], [J, 0]], whose zero block is not stored."""
    J = sp.csr_array(J)
    return sp.block_array([[sp.csr_array(M), J.T], [J, None]], format="csr")


def jointed_chain(links, rng, mass_ratio=1.0):
    """M and J of rods in maximal coordinates, with ball joints, hanging from a fixed point."""
    mass = mass_ratio ** rng.random(links)
    M = sp.diags_array(np.outer(mass, [1, 1, 1, 0.1, 0.1, 0.1]).ravel())
    J = np.zeros((links + 1, 3, links, 6))
    for link, arm in enumerate(rng.normal([0, 0, 0.5], 0.2, (links, 3))):
        turn = np.cross(arm, np.eye(3))
        J[link, :, link], J[link + 1, :, link] = np.c_[np.eye(3), turn], np.c_[-np.eye(3), turn]
    return M, sp.csr_array(J[:-1].reshape(3 * links, -1))


def inertia_of(dense):
    eigenvalues = np.linalg.eigvalsh(dense)
    return (eigenvalues > 0).sum(axis=-1), (eigenvalues < 0).sum(axis=-1)
