"""Turns each kind of `A` and `M` into a function of a `Matvec`."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.backends import backend_of, choose_backend, to_host, transfer
from blocksolve.backends.cpu import CPU
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.iterative import Matvec, RowScaling
from blocksolve.direct.inverse import Inverse, as_operator
from blocksolve.errors import NotSymmetricError
from blocksolve.iterative.control import Products
from blocksolve.matrix.contact_operators import ContactProduct, check_cones
from blocksolve.matrix.contacts import ContactMatrix, Jacobian, operands_of, refuse_uplo, setting_of
from blocksolve.matrix.input.arrays import (
    INT32,
    advice_for,
    as_array,
    copy_to,
    count_worlds,
    float_type,
)
from blocksolve.matrix.input.faults import find_not_symmetric
from blocksolve.matrix.input.staging import Buffers, check_apart
from blocksolve.matrix.operators import (
    Blocked,
    Exact,
    check_square,
    dense_as_csr,
    own_blocksize,
    product_rows,
)
from blocksolve.matrix.quantized import Quantized, quantizer_of
from blocksolve.matrix.reading import Live, Stored, is_matrix, memo_of, read_matrix, read_update
from blocksolve.preconditioners.jacobi import Identity, Jacobi, rowwise_of
from blocksolve.preconditioners.sweeps import ExactSweeps, exact_sweeps

# Random vectors that stand in for the entries of an operator. Each gives a lower bound.
PROBES = 4
# From vectors `(worlds or 1, n)` on the host, to each world's ‖A v‖∞ / ‖abs(A) abs(v)‖∞.
RelativeImage = Callable[[np.ndarray], np.ndarray]


class Operator:
    """What a solver knows of `A`."""

    n: int
    batch: int | None
    dtype: DType
    backend: Backend
    products_held: Products = "exact"  # of the values that `products` last read
    stiff: Array = None  # where both are held, 1 for each world that starts on the exact one
    ours = True  # whether it runs as kernels, which heed gates and can be captured

    def products(self, target: Array = None) -> dict[str, Callable[[Matvec], None]]:
        """The products on the present values, by their names in traces. `target` is for `x`."""
        raise NotImplementedError

    def scale_rows(self, scaling: RowScaling) -> None:
        """Weigh the rows of the values that `products` last read."""
        raise NotImplementedError

    def check_symmetry(self) -> None:
        """Raise NotSymmetricError for a stored matrix that is not symmetric."""

    def relative_image(self, transpose: bool) -> RelativeImage:
        """With no entries to read, products with random vectors estimate abs(A), and Aᵀ."""
        apply, shape = self.products()["exact"], (count_worlds(self.batch), self.n)
        probes = np.random.default_rng(0).uniform(-1, 1, (PROBES, self.n))
        times = functools.partial(_multiply_on_host, apply, self.backend, shape, self.dtype)
        images = [times(probe) for probe in probes] if transpose else []

        def ratio(v: np.ndarray) -> np.ndarray:
            size = _peaks(np.hstack([times(probe * v) for probe in probes]))
            if not transpose:
                return _peaks(times(v)) / size
            sums = [(v * image).sum(axis=1, dtype=np.float64) for image in images]
            return _peaks(np.transpose(sums)) / size

        return ratio

    def updated(self, A: Any) -> "Operator":
        """The operator of another matrix of this size, batch and type. This one stays usable."""
        other = read_operator(A, None, self.backend.name)
        if (other.n, other.batch) != (self.n, self.batch):
            raise ValueError(
                f"the matrix must have {self.n} rows and batch={self.batch}, not {other.n} and "
                f"batch={other.batch}; make a new solver for a new size"
            )
        if other.dtype != self.dtype:
            raise TypeError(f"the matrix must be {self.dtype}, not {other.dtype}")
        return other


def _relative_image(pattern: Pattern, values: Array, worlds: int, transpose: bool) -> RelativeImage:
    """That of a stored matrix, whose values are ready for a back end."""
    rows, values = product_rows(pattern, transpose, CPU, Memo()), to_host(values)
    shape, magnitudes = (worlds, pattern.shape[0]), abs(values)

    def peaks(entries: np.ndarray, v: np.ndarray) -> np.ndarray:
        apply = functools.partial(CPU.iterative.product, rows, entries)
        return _peaks(_multiply_on_host(apply, CPU, shape, values.dtype, v))

    return lambda v: peaks(values, v) / peaks(magnitudes, abs(v))


def _multiply_on_host(
    apply: Callable[[Matvec], None], place: Backend, shape: tuple[int, int], dtype: DType, v: Array
) -> np.ndarray:
    """From the host and to it, with the operator on any back end."""
    x = copy_to(place, np.broadcast_to(v, shape)[..., None], dtype)
    y = place.empty(x.shape, dtype)
    apply(Matvec(x, y, shape[0], 1))
    return to_host(y)[..., 0]


def _peaks(vectors: np.ndarray) -> np.ndarray:
    return abs(vectors).max(axis=1)


class Borrowed(NamedTuple):
    """The `A` of a single solve, which is read only once, and its `b`."""

    A: Any
    b: Any


def read_operator(A: Any, uplo: Uplo, device: str | None) -> Operator:
    borrowed = isinstance(A, Borrowed)
    A, home = (A.A, backend_of(as_array(A.b, "b"))) if borrowed else (A, CPU)
    if _is_stored(A):
        return _Stored(A, uplo, device, borrowed)
    if isinstance(A, Jacobian):
        raise TypeError(f"a Krylov solver cannot take a Jacobian{advice_for(A)}")
    if isinstance(A, ContactMatrix):
        refuse_uplo(uplo)
        return _Contacts(A, device)
    if uplo is not None:
        raise ValueError("uplo is for a stored matrix; pass it to quantize, or leave it out")
    return _Quantized(A, device) if isinstance(A, Quantized) else _Foreign(A, device, home)


def _is_stored(A: Any) -> bool:
    """Whether it is neither quantized, nor of contacts, nor the caller's operator."""
    return is_matrix(A) or not hasattr(A, "matvec")


class _Stored(Operator):
    # The check of symmetry may copy the values. That memory is kept only once updates repeat it.
    _blocked: Blocked | None
    _is_update = False

    def __init__(self, A: Any, uplo: Uplo, device: str | None, borrowed: bool) -> None:
        stored = read_matrix(A, uplo)
        check_square(stored.pattern)
        self.n, self.batch, self.dtype = stored.pattern.shape[0], stored.batch, stored.dtype
        self.backend = choose_backend(device, backend_of(stored.values))
        self._stored, self._uplo = stored, stored.pattern.uplo
        self._live = None if borrowed else Live(A, stored)
        self._found = self.backend.empty((stored.worlds,), INT32)
        self._lay_out(stored.pattern, memo_of(A))

    def products(self, target: Array = None) -> dict[str, Callable[[Matvec], None]]:
        if self._live is not None:
            if not self._live.is_on(self.backend):
                remedy = "pass bs.CSR(A).to('cuda'), and edit its data in place"
                self.backend.require_host_access("follow a matrix through the host", remedy)
            self._take(self._live.given, self._live.read())
        if target is not None:
            check_apart(self._stored.values, target)
        self._exact.load(self._stored)
        return {"exact": self._exact.rowwise()}

    def scale_rows(self, scaling: RowScaling) -> None:
        self._exact.scale_rows(scaling)

    def check_symmetry(self) -> None:
        stored, size = self._stored, own_blocksize(self._pattern)
        if stored.pattern.uplo is None and stored.values.size:
            self._exact.load(stored)
            blocked = self._blocked or Blocked(self._rows, size, self.backend, self._memo)
            values = blocked.view(self._exact.values, stored.worlds)
            self.backend.iterative.find_asymmetry(blocked.rows, blocked.mirror, values, self._found)
            _raise_for_asymmetry(stored, self.dtype, self._found)
            self._blocked = blocked if self._is_update else None

    def relative_image(self, transpose: bool) -> RelativeImage:
        self.products()
        return _relative_image(self._pattern, self._exact.values, self._stored.worlds, transpose)

    def updated(self, A: Any) -> Operator:
        if not _is_stored(A):
            return super().updated(A)
        last, other = self._stored, copy.copy(self)
        stored = read_update(A, last.pattern, self._uplo, self.batch, self.dtype, last.source)
        other._take(A, stored)
        other._live, other._is_update = Live(A, stored), True
        return other

    def _take(self, A: Any, stored: Stored) -> None:
        if stored.pattern != self._pattern:
            self.backend.require_host_access("change the pattern", "solve once before the capture")
            self._lay_out(stored.pattern, memo_of(A))
        self._stored = stored

    def _lay_out(self, pattern: Pattern, memo: Memo) -> None:
        rows = dense_as_csr(pattern)
        self._exact, self._rows = Exact(rows, self.backend, self.dtype, memo), rows
        self._memo, self._blocked, self._pattern = memo, None, pattern


class _Contacts(Operator):
    def __init__(self, H: ContactMatrix, device: str | None) -> None:
        own = setting_of(H)
        self.n, self.batch, self.dtype = H.shape[0], own.batch, own.dtype
        self.backend = choose_backend(device, own.backend)
        self._H, self._product = H, ContactProduct(own._replace(backend=self.backend))

    def products(self, target: Array = None) -> dict[str, Callable[[Matvec], None]]:
        for name, array, _ in operands_of(self._H):
            if backend_of(array).name != self.backend.name:
                remedy = "put all the arrays of M, J and d on the GPU, and edit them in place"
                self.backend.require_host_access(f"follow {name} through the host", remedy)
            if target is not None:
                check_apart(array, target)
        self._product.load(self._H)
        return {"exact": self._product.apply}

    def scale_rows(self, scaling: RowScaling) -> None:
        self._product.scale_rows(scaling)

    def check_symmetry(self) -> None:
        _Stored(self._H.M, None, self.backend.name, borrowed=True).check_symmetry()
        check_cones(self._H)

    def updated(self, A: Any) -> Operator:
        if not is_matrix(A) and _is_stored(A):
            raise TypeError(
                "bare values cannot stand for a ContactMatrix; edit its arrays in place, or pass "
                "another one"
            )
        other = super().updated(A)
        if isinstance(other, _Contacts):
            other._product = self._product  # whose buffers the solver has rehearsed with
        return other


class _Quantized(Operator):
    def __init__(self, Q: Quantized, device: str | None) -> None:
        self.quantizer = quantizer_of(Q)
        form = self.quantizer.form
        if choose_backend(device, form.backend).name != Q.device and device != "auto":
            raise ValueError(f"the quantized matrix is on {Q.device}; pass device= to quantize")
        self.n, self.batch, self.dtype, self.backend = Q.shape[0], Q.batch, Q.dtype, form.backend

    def products(self, target: Array = None) -> dict[str, Callable[[Matvec], None]]:
        with self.quantizer.lock:
            packing = self.quantizer.follow()
            stored, self.stiff = packing.stored, packing.stiff
        if stored is not None and target is not None:
            check_apart(stored.values, target)
        if packing.exact is not None and not packing.can_pay:
            self.products_held = "exact"
            return {"exact": packing.exact.rowwise()}
        self.products_held = "quantized" if packing.exact is None else "both"
        return {
            name: functools.partial(self.quantizer.apply, exactly=name == "exact")
            for name in ("quantized", "exact")
        }

    def check_symmetry(self) -> None:
        if self.n:
            packing = self.quantizer.packing
            _raise_for_asymmetry(packing.stored, self.dtype, packing.asymmetric)

    def scale_rows(self, scaling: RowScaling) -> None:
        self.quantizer.scale_rows(scaling)

    def relative_image(self, transpose: bool) -> RelativeImage:
        with self.quantizer.lock:
            packing = self.quantizer.follow()
        if packing.exact is None:
            return super().relative_image(transpose)
        worlds = packing.form.worlds
        return _relative_image(packing.pattern, packing.exact.values, worlds, transpose)

    def updated(self, A: Any) -> Operator:
        return super().updated(self.quantizer.like(A) if _is_stored(A) else A)


def _raise_for_asymmetry(stored: Stored | None, dtype: DType, found: Array) -> None:
    for world in to_host(found).nonzero()[0]:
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
        self.n, self.batch, self.dtype = A.shape[0], None, float_type(given, "the operator")
        self.backend = choose_backend(
            device, choose_backend("cuda", home) if _is_cupy_operator(A) else home
        )
        self._product = _through_matvec(A, self.backend)

    def products(self, target: Array = None) -> dict[str, Callable[[Matvec], None]]:
        return {"exact": self._product}

    def scale_rows(self, scaling: RowScaling) -> None:
        """It has no rows to read. With weights of 0, the first test alone decides."""
        for array in scaling:
            self.backend.clear(array)


class Preconditioning:
    """What a solver knows of `M`, which may be None."""

    def __init__(self, M: Any, A: Operator, borrowed: bool) -> None:
        self._M, self._inner, self._copies = M, None, None
        self._is_function = callable(M) and not hasattr(M, "matvec")
        self.ours = not self._is_function  # as for an `Operator`
        self._sweeps: ExactSweeps | None = None
        # Whether it costs as much as an exact product or more, and leaves so few iterations that
        # correcting a quantized product would take longer than that saves.
        self.strong = isinstance(M, Inverse) and not isinstance(M, Identity | Jacobi)
        if M is None or self._is_function:
            return
        if isinstance(M, Inverse):
            self._apply, options = as_operator(M)
            (backend, dtype, batch), n = options[:3], M.shape[0]
        else:
            self._inner = inner = _read_matrix_as_inverse(M, A.backend, borrowed)
            backend, dtype, batch, n = inner.backend, inner.dtype, inner.batch, inner.n
            self.ours = inner.ours
        if (n, batch) != (A.n, A.batch):
            raise ValueError(
                f"M has {n} rows and batch={batch}, but A has {A.n} and batch={A.batch}"
            )
        if backend.name != A.backend.name or dtype != A.dtype:
            self._copies = functools.partial(_through_copies, Buffers(backend), dtype)
            self.ours = self.ours and backend.name == A.backend.name
        else:
            self._sweeps = exact_sweeps(M)
            self.strong = self.strong and self._sweeps is None

    def operators(
        self, A: Operator, b: Array, target: Array
    ) -> dict[str, Callable[[Matvec], None]]:
        """Those of one solve, by their names in traces."""
        M = self._M
        if M is None:
            return {}
        if self._is_function:
            home = backend_of(b)
            return {
                "preconditioner": lambda matvec: _call(M, matvec.x.reshape(b.shape), matvec.y, home)
            }
        apply = self._apply if self._inner is None else self._inner.products(target)["exact"]
        if self._copies is not None:
            apply = functools.partial(self._copies, apply)
        elif isinstance(M, Jacobi):
            apply = rowwise_of(M)
        if (
            self._sweeps is not None
            and isinstance(A, _Quantized)
            and A.products_held != "quantized"
        ):
            exact = self._sweeps.renewed(A.quantizer)
            if A.products_held == "exact":
                return {"preconditioner": exact}
            return {"preconditioner": apply, "exact preconditioner": exact}
        return {"preconditioner": apply}


def _read_matrix_as_inverse(M: Any, backend: Backend, borrowed: bool) -> Operator:
    if not _is_stored(M):
        return read_operator(M, None, "auto" if isinstance(M, Quantized) else backend.name)
    if not is_matrix(M):
        as_array(M, "M, if it is not a preconditioner such as bs.jacobi(A),")
    return _Stored(M, None, backend.name, borrowed)


def _through_copies(
    buffers: Buffers, dtype: DType, apply: Callable[[Matvec], None], matvec: Matvec
) -> None:
    """For a preconditioner of another type, such as a float32 factor, or on another device."""
    x, y = (buffers.get(role, matvec.x.shape, dtype) for role in ("x", "y"))
    transfer(x, matvec.x)
    apply(Matvec(x, y, matvec.worlds, matvec.columns))
    transfer(matvec.y, y)


def _is_cupy_operator(operator: Any) -> bool:
    return any(kind.__module__.startswith("cupyx.") for kind in type(operator).__mro__)


def _through_matvec(operator: Any, backend: Backend) -> Callable[[Matvec], None]:
    """SciPy's operators get host arrays, and CuPy's device arrays, wherever the solver runs."""
    if isinstance(operator, LinearOperator) and not isinstance(operator, Inverse):
        place: Backend = CPU
    else:
        place = choose_backend("cuda", backend) if _is_cupy_operator(operator) else backend

    def apply(matvec: Matvec) -> None:
        if matvec.columns == 1:
            return _call(operator.matvec, matvec.x.reshape(-1), matvec.y, place)
        # A column at a time, since a matvec that is written for vectors may misread a matrix.
        x, y = matvec.x[0].T, place.empty(matvec.x[0].T.shape, matvec.y.dtype)
        for column in range(matvec.columns):
            _call(operator.matvec, x[column], y[column], place)
        transfer(matvec.y[0], y.T)

    return apply


def _call(function: Callable[[Array], Any], x: Array, y: Array, place: Backend) -> None:
    """y ← function(x). The function gets a copy, which it may keep or change."""
    result = as_array(function(copy_to(place, x, x.dtype)), "an operator's result")
    if result.shape != x.shape:
        raise ValueError(
            f"an operator returned shape {result.shape} for an array of shape {x.shape}"
        )
    transfer(y.reshape(x.shape), result)
