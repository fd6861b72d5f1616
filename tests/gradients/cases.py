"""Small systems of every kind and storage, with a dense matrix that shares nothing with ours."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.test_interface import REFERENCE, entries_of, signature_of

# The kind, `uplo` and the storage. Each is small, and shares its kernels with the other tests.
CASES = {
    "pos": ("pos", None, "csr"),
    "pos-lower": ("pos", "L", "triangle"),
    "pos-ignored-duplicates": ("pos", "U", "duplicates"),
    "pos-bsr": ("pos", None, "bsr"),
    "sym-duplicates": ("sym", None, "duplicates"),
    "sym-ignored": ("sym", "L", "dense"),
    "gen": ("gen", None, "csc"),
    "gen-duplicates": ("gen", None, "duplicates"),
    "gen-upper": ("gen", "U", "csr"),
}


class Case(NamedTuple):
    plan: Any
    kind: str
    values: np.ndarray
    b: np.ndarray
    basis: np.ndarray  # (*one world's values, n, n): the matrix that each value stands for

    def matrix(self, values, library=np):
        return library.tensordot(values, library.asarray(self.basis), self.basis.ndim - 2)

    def dense_solve(self, values, b, library=np):
        """By the inverse: some second derivatives of `torch.linalg.solve` are wrong."""
        A = self.matrix(values, library)
        return (library.linalg.inv(A) @ b.reshape(*A.shape[:-1], -1)).reshape(b.shape)

    def direction(self, rng):
        """A change of the values that keeps the matrix valid."""
        n, flat = self.basis.shape[-1], self.basis.reshape(-1, self.basis.shape[-1] ** 2)
        change = rng.standard_normal((*self.values.shape[: 2 - self.basis.ndim], n * n))
        copies = np.maximum((flat @ flat.T > 0).sum(axis=1), 1)
        return (change @ flat.T / copies).reshape(self.values.shape)


def make_case(name, batch=None, columns=None, seed=0, order=range(6)):
    kind, uplo, storage = CASES[name]
    rng, n = np.random.default_rng(seed), 6
    filled = patterns.side_by_side(patterns.full(4), patterns.full(2)).toarray() != 0
    filled[3, 0] = filled[0, 3] = False
    filled = filled[np.ix_(order, order)]
    rows, cols = np.nonzero(np.tril(filled) if storage == "triangle" else filled)
    if storage == "duplicates":
        order = rng.permutation(2 * len(rows))
        rows, cols = np.tile(rows, 2)[order], np.tile(cols, 2)[order]
    A = sp.coo_array((np.ones(len(rows)), (rows, cols)))
    A = {"csr": A.tocsr, "triangle": A.tocsr, "csc": A.tocsc, "dense": A.toarray}.get(
        storage, lambda: A.tobsr((2, 2)) if storage == "bsr" else A
    )()
    shape = A.shape if storage == "dense" else A.data.shape
    stored = np.array([_holding(A, unit) for unit in np.eye(np.prod(shape)).reshape(-1, *shape)])

    worlds = () if batch is None else (batch,)
    wanted = rng.uniform(-1, 1, (*worlds, n, n))
    wanted = wanted if kind == "gen" else (wanted + wanted.mT) / 2
    wanted += np.diag([5, 6, 5, 7, 5, 6] if kind == "pos" else [5, -6, 5, -7, -5, 6])
    values = np.tensordot(wanted / np.maximum(stored.sum(axis=0), 1), stored, ([-2, -1], [1, 2]))

    if uplo is not None:
        strict = np.tril(stored, -1) if uplo == "L" else np.triu(stored, 1)
        basis = strict + strict.mT + stored * np.eye(n)
    else:
        basis = stored if kind == "gen" else (stored + stored.mT) / 2
    b = rng.standard_normal((*worlds, n, *(() if columns is None else (columns,))))
    plan = bs.analyze(A, uplo=uplo)
    return Case(plan, kind, values.reshape(*worlds, *shape), b, basis.reshape(*shape, n, n))


def _holding(A, values):
    if isinstance(A, np.ndarray):
        return values
    A = A.copy()
    A.data = values
    return A.toarray()


def needs_a_matching(n=150):
    """A sparse matrix with no diagonal, whose plan's own order has no pivots."""
    rng = np.random.default_rng(4)
    bands = [rng.uniform(-1, 1, n - 1), rng.uniform(4, 5, n), rng.uniform(-1, 1, n - 1)]
    A = sp.diags_array(bands, offsets=[-1, 0, 1], format="csr")[np.roll(np.arange(n), 3)]
    A.sort_indices()
    return A


def assert_documented(solve):
    """As `test_interface.py` does for the names that cost nothing to import."""
    signature = signature_of(solve)
    entry = f"`{solve.__module__}.solve{signature}`".replace("'", '"')
    assert entry in REFERENCE.read_text(encoding="utf-8")
    assert entries_of(solve.__doc__, "Parameters") == list(signature.parameters)
