"""Scenes whose contacts differ in every world, and the dense matrices that they stand for."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

import blocksolve as bs
from tests import patterns
from tests.problems import make_problem

PARENTS = [-1, 0, 1, 2, 1, 4, 0, 6]
BODIES = [patterns.kinematic_tree(PARENTS), patterns.diagonal(3), patterns.full(6)]


class Scene(NamedTuple):
    """Arrays on the host, with a batch axis. What is not live holds NaN and wild columns."""

    mass: object
    values: np.ndarray
    columns: np.ndarray
    count: np.ndarray
    d: np.ndarray

    @property
    def n(self):
        return self.mass.n

    @property
    def J(self):
        """`(worlds, rows, n)`, with zeros in the rows that are not live."""
        J = np.zeros((*self.values.shape[:2], self.n))
        world, row, place = np.nonzero(self.is_live[..., None] & (self.columns >= 0))
        np.add.at(J, (world, row, self.columns[world, row, place]), self.values[world, row, place])
        return J

    @property
    def is_live(self):
        return np.arange(self.values.shape[1]) < self.count[:, None]

    @property
    def dense(self):
        worlds, rows, _ = self.values.shape
        k = 1 if self.d.ndim == 2 else self.d.shape[-1]
        d = np.nan_to_num(self.d.astype(np.float64)).reshape(worlds, rows // k, k, k)
        J = self.J.reshape(worlds, rows // k, k, self.n)
        return self.mass.dense + (J.mT @ d @ J).sum(axis=1)

    @property
    def islands(self):
        k, firsts = 1 if self.d.ndim == 2 else self.d.shape[-1], []
        for J in self.J:
            touched = sp.csr_array(abs(J).reshape(-1, k, self.n).sum(axis=1))
            labels = connected_components(self.mass.pattern + touched.T @ touched)[1]
            firsts.append(np.unique(labels, return_index=True)[1][labels])
        return np.array(firsts, np.int32)

    def on(self, target, uplo=None, **options):
        """A `ContactMatrix` of new arrays on the device."""
        M = bs.CSR(self.mass.matrix.with_values(target.put(self.mass.values)), uplo=uplo)
        values, columns, count, d = map(target.put, self[1:])
        return bs.ContactMatrix(
            M, bs.Jacobian(values, columns, n=self.n, count=count), d, **options
        )

    def write_into(self, target, H):
        arrays = H.M.data, H.J.values, H.J.columns, H.J.count, H.d
        for array, contents in zip(arrays, (self.mass.values, *self[1:]), strict=True):
            target.overwrite(array, contents)

    def take(self, worlds):
        return Scene(
            self.mass.with_values(self.mass.values[worlds]), *(a[worlds] for a in self[1:])
        )

    def rhs(self, columns=None):
        return self.mass.rhs(columns)


def make_scene(worlds, dtype=np.float64, cone=1, seed=0, bodies=BODIES * 2, contacts=6, width=11):
    """A contact has 3 or 4 rows on part of one row of M, or of two. Some rows are in no order."""
    rng, rows = np.random.default_rng(seed), 4 if cone == 1 else cone
    mass = make_problem(
        patterns.shuffled(patterns.side_by_side(*bodies), 1)
        if cone == 2
        else patterns.side_by_side(*bodies),
        dtype,
        worlds,
        seed,
    )
    lower = sp.tril(mass.pattern, format="csr")
    values = np.full((worlds, contacts * rows, width), np.nan, dtype)
    columns = np.full(values.shape, 10**6, np.int32)
    count = rng.integers(contacts + 1, size=worlds).astype(np.int32) * rows
    for world, top in np.ndindex(worlds, contacts):
        own = slice(top * rows, (top + 1) * rows)
        if own.stop <= count[world]:
            dofs = np.concatenate(
                [lower[[i]].indices for i in rng.integers(mass.n, size=rng.integers(1, 3))]
            )
            dofs = dofs[rng.random(len(dofs)) < 0.9][:width]
            columns[world, own] = np.pad(dofs, (0, width - len(dofs)), constant_values=-1)
            if rng.random() < 0.3:
                columns[world, own] = rng.permuted(columns[world, own], axis=1)
            values[world, own] = np.where(
                columns[world, own] < 0, np.nan, rng.normal(size=(rows, width))
            )
    is_live = np.arange(contacts * rows) < count[:, None]
    if cone == 1:
        d = np.where(is_live, rng.uniform(-1, 2, is_live.shape).clip(0), np.nan)
    else:
        roots = rng.normal(size=(worlds, contacts, cone, cone)).astype(dtype)
        d = np.where(
            is_live[:, ::cone, None, None], (roots @ roots.mT + (roots @ roots.mT).mT) / 4, np.nan
        )
    return Scene(mass, values, columns, count, d.astype(dtype))
