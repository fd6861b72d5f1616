"""Enough of cupyx.scipy.sparse to hand a matrix in: each format's arrays, and no arithmetic.

Build one from a SciPy matrix, or from a tuple of device arrays and a shape.
"""

import numpy as np
import scipy.sparse

from tests.cuda_host.standin.arrays import asarray


class spmatrix:
    """The base that `issparse` looks for."""


class _Stored(spmatrix):
    _index_names = ()

    def __init__(self, arg1, shape=None):
        if isinstance(arg1, tuple):
            data, *indices = self._flatten(arg1)
        else:
            host = arg1.asformat(self.format)
            data, shape = host.data, host.shape
            indices = [getattr(host, name) for name in self._index_names]
        self.data = asarray(data)
        self._shape = tuple(shape)
        for name, array in zip(self._index_names, indices, strict=True):
            setattr(self, name, asarray(array, np.int32))

    @staticmethod
    def _flatten(parts):
        return parts

    @property
    def shape(self):
        return self._shape

    @property
    def ndim(self):
        return 2

    @property
    def dtype(self):
        return self.data.dtype

    def get(self):
        indices = [getattr(self, name).get() for name in self._index_names]
        parts = (self.data.get(), *([tuple(indices)] if self.format == "coo" else indices))
        return getattr(scipy.sparse, f"{self.format}_matrix")(parts, shape=self.shape)

    def tocsr(self):
        return csr_matrix(self.get())


class _Listed(_Stored):
    """A format that stores one value for each entry."""

    @property
    def nnz(self):
        return self.data.size


class csr_matrix(_Listed):
    format = "csr"
    _index_names = ("indices", "indptr")


class csc_matrix(_Listed):
    format = "csc"
    _index_names = ("indices", "indptr")


class coo_matrix(_Listed):
    format = "coo"
    _index_names = ("row", "col")

    @staticmethod
    def _flatten(parts):
        return parts[0], *parts[1]


class dia_matrix(_Stored):
    format = "dia"
    _index_names = ("offsets",)


for _format in csr_matrix, csc_matrix, coo_matrix, dia_matrix:
    _format.__module__ = "cupyx.scipy.sparse"


def issparse(x):
    return isinstance(x, spmatrix)
