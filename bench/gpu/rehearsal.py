"""A GPU for rehearsals: the tests' stand-in for CuPy, and NumPy in place of the peers.

The imitations take the real routines' arguments, raw addresses included, and compute from them. So
a swapped argument gives a wrong answer here as it would on a GPU. Time does not pass.
"""

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import cg, spsolve

from bench import robots
from tests.cuda_host import stand_in

PROPERTIES = {
    "name": b"host executor (rehearsal)",
    "l2CacheSize": 256,
    **dict.fromkeys(["major", "minor", "multiProcessorCount", "totalGlobalMem"], 0),
}
DENSE_HANDLE, SPARSE_HANDLE, DESCRIPTOR = 1, 2, 3

# A short sample and then a long one take both paths of the timing loop, and end it.
_MILLISECONDS = itertools.cycle([1.0, 3000.0])


@contextlib.contextmanager
def imitated_gpu() -> Iterator[None]:
    """The additions to the stand-in are not undone: this is for a process of its own."""
    with stand_in():
        _add_cupy()
        _add_nvmath()
        _add_warp()
        yield


def _module(path: str, **members: Any) -> None:
    module = sys.modules.setdefault(path, ModuleType(path))
    vars(module).update(members)
    parent, _, child = path.rpartition(".")
    if parent:
        _module(parent, **{child: module})


def _add_cupy() -> None:
    _module("cupy", matmul=lambda x1, x2, out: out.set(x1.get() @ x2.get()))
    _module("cupy.cuda", get_elapsed_time=_elapsed_time, set_allocator=lambda allocator: None)
    _module("cupy.cuda.runtime", getDeviceProperties=lambda device: PROPERTIES)
    _module(
        "cupy.cuda.device",
        get_cusolver_handle=lambda: DENSE_HANDLE,
        get_cusolver_sp_handle=lambda: SPARSE_HANDLE,
    )
    _module("cupy.cuda.cusparse", createMatDescr=lambda: DESCRIPTOR)
    _module("cupy.cuda.cusolver", spotrfBatched=_potrf, spotrsBatched=_potrs, dcsrlsvchol=_lsvchol)
    _module("cupyx.cusparse", spmv=lambda a, x, y: y.set(a.get() @ x.get()))
    _module("cupyx.scipy.sparse.linalg", cg=_cg)


def _cg(A: Any, b: Any, *, rtol: float, M: Any, callback: Any = None) -> tuple[Any, int]:
    x, info = cg(A.get(), b.get(), rtol=rtol, M=M.get(), callback=callback)
    return sys.modules["cupy"].asarray(x), info


def _elapsed_time(start_event: Any, end_event: Any) -> float:
    return next(_MILLISECONDS)


def _memory(address: int, dtype: type, *shape: int) -> np.ndarray:
    """The stand-in's device memory, once the work that is queued for it has run."""
    sys.modules["cupy"].cuda.get_current_stream().synchronize()
    items = ctypes.POINTER(np.ctypeslib.as_ctypes_type(np.dtype(dtype)))
    return np.ctypeslib.as_array(ctypes.cast(int(address), items), shape)


def _matrices(pointers: int, count: int, rows: int, columns: int, lead: int) -> list[np.ndarray]:
    addresses = _memory(pointers, np.uint64, count)
    return [_memory(address, np.float32, columns, lead).T[:rows] for address in addresses]


def _potrf(handle: int, uplo: int, n: int, A: int, lda: int, info: int, count: int) -> None:
    assert handle == DENSE_HANDLE
    for matrix in _matrices(A, count, n, n, lda):
        matrix[:] = scipy.linalg.cholesky(matrix, lower=uplo == 0)
    _memory(info, np.int32, count)[:] = 0


def _potrs(*arguments: int) -> None:
    handle, uplo, n, columns, A, lda, B, ldb, _, count = arguments
    assert handle == DENSE_HANDLE
    pairs = zip(_matrices(A, count, n, n, lda), _matrices(B, count, n, columns, ldb), strict=True)
    for factor, b in pairs:
        b[:] = scipy.linalg.cho_solve((factor, uplo == 0), b)


def _lsvchol(*arguments: Any) -> None:
    handle, n, nnz, descriptor, values, indptr, indices, b, _, _, x, singularity = arguments
    assert (handle, descriptor) == (SPARSE_HANDLE, DESCRIPTOR)
    pattern = _memory(indices, np.int32, nnz), _memory(indptr, np.int32, n + 1)
    A = sp.csr_array((_memory(values, np.float64, nnz), *pattern))
    _memory(x, np.float64, n)[:] = spsolve(A, _memory(b, np.float64, n))
    _memory(singularity, np.int32, 1)[:] = -1


def _add_nvmath() -> None:
    @contextlib.contextmanager
    def solver(a: Any, b: Any, *, options: dict[str, str]) -> Iterator[SimpleNamespace]:
        assert options == {"sparse_system_type": "SPD", "sparse_system_view": "LOWER"}
        held = SimpleNamespace()
        yield SimpleNamespace(
            plan=lambda: setattr(held, "lower", np.tril(a.get().toarray())),
            factorize=lambda: setattr(held, "factor", scipy.linalg.cho_factor(held.lower, True)),
            solve=lambda: sys.modules["cupy"].asarray(scipy.linalg.cho_solve(held.factor, b.get())),
        )

    _module(
        "nvmath.sparse.advanced",
        DirectSolver=solver,
        DirectSolverMatrixType=SimpleNamespace(SPD="SPD"),
        DirectSolverMatrixViewType=SimpleNamespace(LOWER="LOWER"),
    )


def _add_warp() -> None:
    recorded: list[Callable[[], None]] = []

    def array(data: np.ndarray, dtype: type) -> SimpleNamespace:
        held: np.ndarray = np.array(data, np.float32 if dtype is float else dtype)
        return SimpleNamespace(numpy=lambda: held, fill_=held.fill)

    def factor_solve(m: Any, d: Any, M: Any, L: Any, D: Any, x: Any, y: Any) -> None:
        def run() -> None:
            inertia = robots.Inertia(M.numpy(), m.M_colind, np.append(m.M_rowadr, len(m.M_colind)))
            x.numpy()[:] = np.linalg.solve(inertia.dense(), y.numpy()[..., None])[..., 0]

        recorded.append(run)

    def capture() -> contextlib.AbstractContextManager[SimpleNamespace]:
        recorded.clear()
        return contextlib.nullcontext(SimpleNamespace(graph=recorded))

    _module(
        "warp",
        init=lambda: None,
        array=array,
        Stream=lambda cuda_stream: cuda_stream,
        ScopedStream=contextlib.nullcontext,
        ScopedCapture=capture,
        capture_launch=lambda graph: [run() for run in graph],
    )
    _module(
        "mujoco_warp",
        put_model=lambda mjm: mjm,
        make_data=lambda mjm, nworld: SimpleNamespace(qLD=None, qLDiagInv=None),
    )
    _module("mujoco_warp._src.smooth", factor_solve_i=factor_solve)
