"""The peers for batches: MuJoCo from a compiled loop, and NumPy. Threads split the worlds."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from bench.robots import Inertia

# Factoring and solving take nothing from the arena; compiling the model takes a little.
ARENA_BYTES_PER_DOF = 1024


class MujocoLoop:
    """`mj_factorM` and `mj_solveM` for each world, on an `MjData` that holds its matrix."""

    def __init__(self, M: Inertia, b: np.ndarray, x: np.ndarray, threads: int) -> None:
        import mujoco

        self._model = _hinge_model(M)
        self._worlds = [mujoco.MjData(self._model) for _ in M.values]
        for data, values in zip(self._worlds, M.values, strict=True):
            data.M[:] = values
        self._addresses = np.array([data._address for data in self._worlds], np.uintp)
        self._b, self._x, self._threads = b, x, threads

    def __call__(self) -> np.ndarray:
        split(self._step, len(self._worlds), self._threads)
        return self._x

    def repeat_first_world(self, factors: bool) -> np.ndarray:
        """One step with the first world for each right-hand side, or only its solve."""
        model, addresses = np.uintp(self._model._address), self._addresses[:1].repeat(len(self._b))
        _compiled_loop()(model, addresses, self._x, self._b, factors)
        return self._x

    def _step(self, share: slice) -> None:
        model = np.uintp(self._model._address)
        _compiled_loop()(model, self._addresses[share], self._x[share], self._b[share], True)


def numpy_solve(stack: np.ndarray, b: np.ndarray, threads: int) -> list[np.ndarray]:
    """`numpy.linalg.solve`, which has no threads of its own over a batch, on each share."""
    return split(lambda share: np.linalg.solve(stack[share], b[share, :, None]), len(b), threads)


def split(work: Callable[[slice], Any], worlds: int, threads: int) -> list[Any]:
    """Give each thread, this one included, an even share of the worlds."""
    shares = [slice(worlds * t // threads, worlds * (t + 1) // threads) for t in range(threads)]
    others = [_pool(threads - 1).submit(work, share) for share in shares[1:]]
    return [work(shares[0]), *(other.result() for other in others)]


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def _hinge_model(M: Inertia) -> Any:
    """A model with one hinged body a row, whose inertia has the pattern of `M`."""
    import mujoco

    spec = mujoco.MjSpec()
    spec.memory = ARENA_BYTES_PER_DOF * max(M.n, 16)
    bodies: list[Any] = []
    for parent in M.parents:
        body = (bodies[parent] if parent >= 0 else spec.worldbody).add_body(pos=[0.1, 0, 0])
        body.add_joint()
        body.mass, body.inertia, body.ipos = 1, [1, 1, 1], [0, 0, 0]
        body.explicitinertial = True
        bodies.append(body)
    model = spec.compile()
    if not np.array_equal(model.M_colind, M.indices):
        raise ValueError("the pattern is not that of a kinematic tree in depth-first order")
    return model


@cache
def mujoco_library() -> ctypes.CDLL:
    import mujoco

    folder = Path(mujoco.__file__).parent
    return ctypes.CDLL(str(next(iter([*folder.glob("libmujoco*"), folder / "mujoco.dll"]))))


@cache
def _compiled_loop() -> Callable[..., None]:
    library, address = mujoco_library(), ctypes.c_size_t
    factor, solve = library.mj_factorM, library.mj_solveM
    factor.argtypes, solve.argtypes = [address] * 2, [address] * 4 + [ctypes.c_int]
    factor.restype = solve.restype = None

    @numba.njit(nogil=True)
    def loop(model: int, worlds: np.ndarray, x: np.ndarray, b: np.ndarray, factors: bool) -> None:
        for world, data in enumerate(worlds):
            if factors:
                factor(model, data)
            solve(model, data, x[world].ctypes.data, b[world].ctypes.data, 1)

    return loop
