"""What CSR and BSR matrices hold, and the ways to move it."""

import operator
from typing import Any, Self

import numpy as np
import scipy.sparse

from blocksolve._locks import new_lock
from blocksolve.analysis.conversion import compress
from blocksolve.analysis.indexing import Gather, Indices
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import backend_of, choose_backend, to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Array, Backend, DType
from blocksolve.matrix.arrays import check_same_type, copy_to, made_ready
from blocksolve.matrix.indices import check_size
from blocksolve.matrix.operands import Workspace
from blocksolve.matrix.reading import Checked, Stored, read_values
from blocksolve.matrix.staging import Staging, overlap


def gathered(stored: Stored, gather: Gather, shape: tuple[int, ...], dtype: DType) -> Array:
    """New values of `shape` for each world, through a map that is on the values' device."""
    backend = backend_of(stored.values)
    out = backend.empty(shape if stored.batch is None else (stored.batch, *shape), dtype)
    backend.gather(gather, made_ready(backend, stored.values, dtype), out, stored.worlds)
    return out


def converted(stored: Stored, pattern: Pattern, gather: Gather, dtype: DType) -> Stored:
    check_size(max(pattern.shape), pattern.nnz)
    gather = backend_of(stored.values).upload(gather)
    values = gathered(stored, gather, pattern.values_shape, dtype)
    return Stored(pattern, values, stored.batch, fixed=stored.fixed)


class Storage(Checked):
    """A fixed pattern, and values that the caller may change in place."""

    def _adopt(self, stored: Stored, dtype: DType, memo: Memo | None = None) -> Self:
        pattern, values, batch = stored.pattern, stored.values, stored.batch
        backend = backend_of(values)
        if values.dtype != dtype:
            values, stored = copy_to(backend, values, dtype), stored._replace(source=None)
        shape = pattern.values_shape if batch is None else (batch, *pattern.values_shape)
        self._stored = stored._replace(
            values=values if values.shape == shape else values.reshape(shape)
        )
        self._backend: Backend = backend
        self._memo = memo or Memo()
        self._staging = Staging(backend, dtype)
        self._workspace = Workspace()  # for `hessian`
        self._lock = new_lock()
        return self

    def _like(self, stored: Stored) -> Self:
        memo = self._memo if stored.pattern is self._stored.pattern else None
        return object.__new__(type(self))._adopt(stored, self.dtype, memo)

    def _set_fixed(self, fixed: bytes | None) -> None:
        if fixed is not self._stored.fixed:
            self._stored = self._stored._replace(fixed=fixed)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one world."""
        return self._stored.pattern.shape

    @property
    def batch(self) -> int | None:
        """The number of worlds, or None if the matrix is not batched."""
        return self._stored.batch

    @property
    def dtype(self) -> DType:
        """float32 or float64."""
        return self._stored.values.dtype

    @property
    def device(self) -> str:
        """Where the values live: `"cpu"`, or `"cuda:0"` and so on."""
        return self._backend.name

    @property
    def nnz(self) -> int:
        """The values that one world stores, zeros and duplicates included."""
        return self._stored.pattern.nnz

    @property
    def nbytes(self) -> int:
        """The memory of the values and the index arrays."""
        return self._stored.values.nbytes + self._stored.pattern.nbytes

    @property
    def data(self) -> Array:
        """The values, with a leading batch axis if there is one. They may be edited in place."""
        self._check_source()
        return self._stored.values

    @data.setter
    def data(self, data: Any) -> None:
        if data is not self._stored.values:  # `A.data *= 2` assigns the same array
            replacement = self.with_values(data)
            if (replacement.batch, replacement.device) != (self.batch, self.device):
                raise ValueError("assigning data keeps the batch and the device; use with_values")
            self._stored = replacement._stored

    @property
    def indices(self) -> Indices:
        """The column of each entry or block: a read-only int32 array on the host."""
        return self._stored.pattern.minor

    @property
    def indptr(self) -> Indices:
        """Where each row starts in `indices`: a read-only int32 array on the host."""
        return self._stored.pattern.major

    @property
    def fixed(self) -> np.ndarray | None:
        """The rows that an `Assembler` fixed: read-only bools `(n,)` on the host, or else None.

        A matrix that is made from this one keeps them, and `hessian` leaves them out of `J`.
        """
        fixed = self._stored.fixed
        return None if fixed is None else np.frombuffer(fixed, np.bool_)

    def with_values(self, data: Any) -> Self:
        """A matrix of this pattern and type that shares `data`.

        Parameters
        ----------
        data : array
            Values in the order of `self.data`. The batch and the device may differ.

        Returns
        -------
        CSR or BSR
        """
        stored = read_values(self._stored.pattern, data, "data")
        check_same_type(stored.values, self.dtype, "data")
        source = self._stored.source if overlap(stored.values, self.data) else None
        return self._like(stored._replace(source=source, fixed=self._stored.fixed))

    def to(self, device: str) -> Self:
        """This matrix if it is on `device` already, and otherwise a copy there.

        Parameters
        ----------
        device : {"cpu", "cuda", "cuda:N", "auto"}

        Returns
        -------
        CSR or BSR
        """
        backend = choose_backend(device, self._backend)
        if backend.name == self.device:
            return self
        return self.with_values(copy_to(backend, self.data, self.dtype))

    def to_scipy(self, world: int | None = None) -> Any:
        """A copy of the whole matrix, also under `uplo`, on the host.

        Parameters
        ----------
        world : int, optional
            Which world. A batch needs it.

        Returns
        -------
        scipy.sparse.csr_array or scipy.sparse.bsr_array
        """
        pattern, values = self._stored.pattern, to_host(self._values_of(world))
        if pattern.uplo is not None:
            pattern, gather = compress(pattern.whole_entries(), self.shape, "csr")
            values = converted(Stored(pattern, values, None), pattern, gather, self.dtype).values
        kind = scipy.sparse.bsr_array if pattern.format == "bsr" else scipy.sparse.csr_array
        return kind((values, pattern.minor, pattern.major), shape=self.shape, copy=True)

    def __repr__(self) -> str:
        pattern = self._stored.pattern
        facts = [f"{self.shape[0]}×{self.shape[1]}", f"{self.nnz} values", str(self.dtype)]
        facts += [f"blocks of {pattern.block[0]}"] * (pattern.format == "bsr")
        facts += [f"uplo={pattern.uplo!r}"] * (pattern.uplo is not None)
        facts += [f"{self.batch} worlds"] * (self.batch is not None)
        return f"<{type(self).__name__} {', '.join(facts)}, on {self.device}>"

    def __getstate__(self) -> tuple[Stored, str]:
        return self._stored._replace(values=to_host(self.data)), self.device

    def __setstate__(self, state: tuple[Stored, str]) -> None:
        stored, device = state
        backend = choose_backend(device, backend_of(stored.values))
        values = made_ready(backend, stored.values, stored.dtype)
        source = stored.source if values is stored.values else None
        self._adopt(stored._replace(values=values, source=source), stored.dtype)

    def _values_of(self, world: int | None) -> Array:
        if self.batch is None and world is None:
            return self.data
        if self.batch is None:
            raise ValueError("this matrix is not batched, so it takes no world")
        if world is None or not -self.batch <= operator.index(world) < self.batch:
            raise ValueError(f"pass world= to choose one of the {self.batch} worlds, not {world}")
        return self.data[operator.index(world)]
