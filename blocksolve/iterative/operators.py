"""Turns each kind of `A` and `M` into a function of a `Flow`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.pattern import Uplo
from blocksolve.backends import backend_of, choose_backend, to_host, transfer
from blocksolve.backends.cpu import CPU
from blocksolve.backends.iterative_protocol import Flow, Packed
from blocksolve.backends.protocol import Array, Backend, DType
from blocksolve.direct.inverse import Inverse
from blocksolve.errors import NotSymmetricError
from blocksolve.iterative.control import Products
from blocksolve.iterative.foreign import call, is_cupy_operator, through_matvec
from blocksolve.iterative.sweeps import Sgs
from blocksolve.matrix.arrays import INT32, as_array, copy_to, float_type
from blocksolve.matrix.faults import find_not_symmetric
from blocksolve.matrix.operators import Blocked, Exact, check_square, own_blocksize
from blocksolve.matrix.quantized import Quantized
from blocksolve.matrix.reading import Checked, Stored, is_matrix, memo_of, read_matrix
from blocksolve.matrix.staging import check_apart


class Operator:
    """What a solver knows of `A`."""

    n: int
    batch: int | None
    dtype: DType
    backend: Backend
    products_held: Products = "exact"
    ours = True  # whether it runs as kernels, which heed gates and can be captured

    def products(self, target: Array = None) -> dict[str, Callable[[Flow], None]]:
        """The products on the present values, by their names in scripts. `target` is for `x`."""
        raise NotImplementedError

    def check_symmetry(self) -> None:
        """Raise NotSymmetricError for a stored matrix that is not symmetric."""


class Borrowed(NamedTuple):
    """The `A` of a single solve, which needs no copy, and its `b`."""

    A: Any
    b: Any


def read_operator(A: Any, uplo: Uplo, device: str | None) -> Operator:
    borrowed = isinstance(A, Borrowed)
    A, home = (A.A, backend_of(as_array(A.b, "b"))) if borrowed else (A, CPU)
    if not isinstance(A, Quantized) and not _is_foreign(A):
        return _Stored(A, uplo, device, snapshot=not borrowed)
    if uplo is not None:
        raise ValueError("uplo is for a stored matrix; pass it to quantize, or leave it out")
    return _Quantized(A, device) if isinstance(A, Quantized) else _Foreign(A, device, home)


def _is_foreign(operator: Any) -> bool:
    return not is_matrix(operator) and hasattr(operator, "matvec")


class _Stored(Operator):
    def __init__(self, A: Any, uplo: Uplo, device: str | None, snapshot: bool) -> None:
        stored = read_matrix(A, uplo)
        check_square(stored.pattern)
        self.n, self.batch, self.dtype = stored.pattern.shape[0], stored.batch, stored.dtype
        self.backend = choose_backend(device, backend_of(stored.values))
        self._live = A if isinstance(A, Checked) else None
        if snapshot and self._live is None:
            stored = stored._replace(values=copy_to(self.backend, stored.values, self.dtype))
        self._stored, self._memo = stored, memo_of(A)
        self._exact = Exact(stored.pattern, self.backend, self.dtype, self._memo)

    def products(self, target: Array = None) -> dict[str, Callable[[Flow], None]]:
        stored = self._stored if self._live is None else self._live._stored
        if target is not None:
            check_apart(stored.values, target)
        self._exact.load(stored)
        return {"exact": self._exact.apply}

    def check_symmetry(self) -> None:
        stored, backend = self._stored, self.backend
        if stored.pattern.uplo is None and stored.values.size:
            self._exact.load(stored)
            blocked = Blocked(stored.pattern, own_blocksize(stored.pattern), backend, self._memo)
            found = backend.empty((stored.worlds,), INT32)
            values = blocked.view(self._exact.values, stored.worlds)
            backend.iterative.find_asymmetry(blocked.rows, blocked.mirror, values, found)
            _raise_for_asymmetry(stored, self.dtype, found)


class _Quantized(Operator):
    def __init__(self, Q: Quantized, device: str | None) -> None:
        form = Q._packing.form
        if choose_backend(device, form.backend).name != Q.device and device != "auto":
            raise ValueError(f"the quantized matrix is on {Q.device}; pass device= to quantize")
        self.n, self.batch, self.dtype, self.backend = Q.shape[0], Q.batch, Q.dtype, form.backend
        self._matrix, self.products_held = Q, "both" if form.keeps_exact else "quantized"

    def products(self, target: Array = None) -> dict[str, Callable[[Flow], None]]:
        Q, stored = self._matrix, self._matrix._packing.stored
        if stored is not None and target is not None:
            check_apart(stored.values, target)
        return {
            name: functools.partial(Q._apply_in_turn, exactly=name == "exact")
            for name in ("quantized", "exact")
        }

    def check_symmetry(self) -> None:
        if self.n:
            packing = self._matrix._packing
            _raise_for_asymmetry(packing.stored, self.dtype, packing.asymmetric)


def _raise_for_asymmetry(stored: Stored | None, dtype: DType, found: Array) -> None:
    for world in np.flatnonzero(to_host(found)):
        if stored is None:
            raise NotSymmetricError("the quantized matrix is not symmetric; use gmres or bicgstab")
        if error := find_not_symmetric(stored, dtype, int(world)):
            raise error


class _Foreign(Operator):
    ours = False

    def __init__(self, A: Any, device: str | None, home: Backend) -> None:
        if len(A.shape) != 2 or A.shape[0] != A.shape[1]:
            raise ValueError(f"the operator must be square, not of shape {A.shape}")
        given = np.dtype(getattr(A, "dtype", None))
        if given.kind not in "fiub":
            raise TypeError(f"the operator must be real, not {given}")
        self.n, self.batch, self.dtype = A.shape[0], None, float_type(given, "the operator")
        self.backend = choose_backend(
            device, choose_backend("cuda", home) if is_cupy_operator(A) else home
        )
        self._product = through_matvec(A, self.backend)

    def products(self, target: Array = None) -> dict[str, Callable[[Flow], None]]:
        return {"exact": self._product}


def exact_sweeps(M: Any, A: Operator) -> Callable[[Flow], None] | None:
    """What replaces quantized sweeps in a system that has left the quantized matrix.

    Sweeps over blocks that were too coarse to iterate on would hold it back for good.
    """
    if not (isinstance(M, Sgs) and isinstance(M._blocks, Packed) and isinstance(A, _Quantized)):
        return None
    alike = M._options.backend == A.backend and M.dtype == A.dtype
    kept = A.products_held == "both"
    return functools.partial(M._apply_exactly, A._matrix) if alike and kept else None


def read_preconditioner(M: Any, A: Operator) -> tuple[Callable[[Flow, Array], None], bool]:
    """A function of a flow and the caller's `b`, and whether it is made of our own kernels."""
    if callable(M) and not hasattr(M, "matvec"):
        return lambda flow, b: call(M, flow.x.reshape(b.shape), flow.y, backend_of(b)), False
    if isinstance(M, Inverse):
        (backend, dtype, batch), n, ours = M._options[:3], M.shape[0], True
        apply: Callable[[Flow], None] = M._apply
    else:
        if not is_matrix(M) and not hasattr(M, "matvec"):
            M = as_array(M, "M, if it is not a preconditioner such as bs.jacobi(A),")
        inner = read_operator(M, None, "auto" if isinstance(M, Quantized) else A.backend.name)
        backend, dtype, batch = inner.backend, inner.dtype, inner.batch
        n, ours = inner.n, inner.ours

        def apply(flow: Flow) -> None:
            inner.products()["exact"](flow)

    if (n, batch) != (A.n, A.batch):
        raise ValueError(f"M has {n} rows and batch={batch}, but A has {A.n} and batch={A.batch}")
    if backend.name != A.backend.name or dtype != A.dtype:
        apply = _through_copies(apply, backend, dtype)
        ours = ours and backend.name == A.backend.name
    return lambda flow, b: apply(flow), ours


def _through_copies(
    apply: Callable[[Flow], None], backend: Backend, dtype: DType
) -> Callable[[Flow], None]:
    """For a preconditioner of another type, such as a float32 factor, or on another device."""
    buffers: dict[tuple[int, ...], Array] = {}

    def through(flow: Flow) -> None:
        if flow.x.shape not in buffers:
            buffers[flow.x.shape] = backend.empty((2, *flow.x.shape), dtype)
        x, y = buffers[flow.x.shape][0], buffers[flow.x.shape][1]
        transfer(x, flow.x)
        apply(Flow(x, y, flow.worlds, flow.columns))
        transfer(flow.y, y)

    return through
