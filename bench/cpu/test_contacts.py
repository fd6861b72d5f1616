"""A whole contact solve: `examples/contact_newton.py` against MuJoCo's Newton solver.

Both start from `qacc_smooth`, and end with `qacc`, `efc_force` and `qfrc_constraint`. Each is
given M, the rows and their references in its own layout, so `blocksolve.mujoco`'s copy is not
timed. We find the islands in each call, while MuJoCo has them from `mj_island`.
"""

import copy
import ctypes
import importlib
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytest
from numba.experimental import jitclass

import blocksolve as bs
from bench import scenes
from bench.accuracy import acceleration_check
from bench.cpu.batch_peers import mujoco_library, split
from bench.cpu.race import US, Contestant
from bench.robots import Inertia
from bench.sizes import Sizes
from blocksolve.mujoco import constraints, inertia

mujoco = pytest.importorskip("mujoco")

EXAMPLES = Path(__file__).parents[2] / "examples"
# Each scene's model, how many times fewer worlds it has than a batch of robots, and their steps.
SCENES = {
    "humanoids": (scenes.humanoid, 8, (100, 900)),
    "boxes": (partial(scenes.humanoid, boxes=16), 32, (100, 900)),
    "piles": (scenes.piles, 32, (60, 160)),
}
PROBLEMS = [f"{scene}-{cone}" for scene in SCENES for cone in ("pyramidal", "elliptic")]
EXACT_TOLERANCE = 1e-14
PROFILED_SOLVES = 3


@pytest.mark.parametrize("problem", PROBLEMS)
def test_contacts(
    race: Callable, record: Callable, sizes: Sizes, problem: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.syspath_prepend(EXAMPLES)
    scene, cone = problem.split("-")
    build, fewer, steps = SCENES[scene]
    model = build(cone)
    worlds = scenes.states(model, max(2, sizes.worlds // fewer), steps)
    M, precise = inertia(model, worlds), copy.copy(model)
    precise.opt.tolerance = EXACT_TOLERANCE
    _solve_in_mujoco(precise, worlds)()
    lower = Inertia(M.data, M.indices, M.indptr)
    check = acceleration_check(lower, _gather(worlds, "qacc"), scenes.TOLERANCE)

    def spoil() -> None:
        for data in worlds:
            data.qacc.fill(np.nan)

    loop = _solve_in_mujoco(model, worlds)
    peer = Contestant("mujoco", loop, lambda _: check(_gather(worlds, "qacc")), spoil)
    newton = importlib.import_module("contact_newton").Newton
    solver = newton(M, constraints(model, worlds), scenes.TOLERANCE)
    solve = partial(solver.solve, _gather(worlds, "qfrc_smooth"), _gather(worlds, "qacc_smooth"))
    ours = Contestant(
        US, solve, lambda found: check(found[0]), partial(solver.results.fill, np.nan)
    )
    figures = race(ours, [peer])
    figures[US]["shares"] = _shares(solver, solve)
    record("contacts", figures, n=model.nv, worlds=len(worlds))


def _gather(worlds: list[Any], name: str) -> np.ndarray:
    return np.array([getattr(data, name) for data in worlds])


def _solve_in_mujoco(model: Any, worlds: list[Any]) -> Callable[[], Any]:
    addresses, loop = np.array([data._address for data in worlds], np.uintp), _compiled_loop()

    def work(share: slice) -> None:
        loop(np.uintp(model._address), addresses[share])

    return partial(split, work, len(worlds), bs.get_num_threads())


@cache
def _compiled_loop() -> Callable[..., None]:
    solve = mujoco_library().mj_fwdConstraint
    solve.argtypes, solve.restype = [ctypes.c_size_t] * 2, None

    @numba.njit(nogil=True)
    def loop(model: int, worlds: np.ndarray) -> None:
        for data in worlds:
            solve(model, data)

    return loop


_clock_gettime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_size_t)(
    ("clock_gettime", ctypes.CDLL(None))
)


@cache
def _timed_handle(handle_type: Any) -> type:
    """A class whose `factor_solve` is a handle's, and adds up the time that it takes."""
    monotonic = time.CLOCK_MONOTONIC

    @jitclass(
        [("handle", handle_type), ("stamps", numba.int64[:, ::1]), ("seconds", numba.float64)]
    )
    class Timed:
        def __init__(self, handle: Any) -> None:
            self.handle, self.stamps, self.seconds = handle, np.zeros((2, 2), np.int64), 0.0

        def factor_solve(self, values: None, b: Any, x: Any, where: Any) -> int:
            start, stop = self.stamps[0], self.stamps[1]
            _clock_gettime(monotonic, start.ctypes.data)
            failed = self.handle.factor_solve(values, b, x, where)
            _clock_gettime(monotonic, stop.ctypes.data)
            self.seconds += stop[0] - start[0] + (stop[1] - start[1]) / 1e9
            return failed

    return Timed


def _shares(solver: Any, solve: Callable[[], Any]) -> dict[str, float]:
    """Of a solve on one thread. It leaves clocks on the handles, so it follows the race."""
    handles, threads = [chunk.handle for chunk in solver.chunks], bs.get_num_threads()
    for chunk, handle in zip(solver.chunks, handles, strict=True):
        chunk.handle = _timed_handle(numba.typeof(handle))(handle)
    bs.set_num_threads(1)
    solve()
    before, start = sum(chunk.handle.seconds for chunk in solver.chunks), time.perf_counter()
    for _ in range(PROFILED_SOLVES):
        solve()
    whole = time.perf_counter() - start
    bs.set_num_threads(threads)
    share = (sum(chunk.handle.seconds for chunk in solver.chunks) - before) / whole
    return {"factor_solve": share, "products and line searches": 1 - share}
