"""A whole contact solve: `examples/contact_newton.py` against MuJoCo's Newton solver.

Both start from `qacc_smooth`, and end with `qacc`, `efc_force` and `qfrc_constraint`. Each is
given M, the rows and their references in its own layout, so `blocksolve.mujoco`'s copy is not
timed. We find the islands in each call, while MuJoCo has them from `mj_island`.
"""

import collections
import copy
import ctypes
import importlib
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pytest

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
    ours = Contestant(US, solve, lambda found: check(found[0]), partial(solver.dofs.a.fill, np.nan))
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


def _shares(solver: Any, solve: Callable[[], Any]) -> dict[str, float]:
    """Each call's share of a solve. It leaves clocks on those calls, so it follows the race."""
    seconds: dict[str, float] = collections.defaultdict(float)

    def timed(name: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments, **options)
        seconds[name] += time.perf_counter() - start
        return result

    J, each_world = solver.J, solver.each_world
    solver.J = SimpleNamespace(
        shape=J.shape,
        columns=J.columns,
        count=J.count,
        matvec=partial(timed, "J.matvec", J.matvec),
        rmatvec=partial(timed, "J.rmatvec", J.rmatvec),
    )
    solver.F = SimpleNamespace(factor_solve=partial(timed, "factor_solve", solver.F.factor_solve))
    solver.H.islands = partial(timed, "H.islands", solver.H.islands)
    solver.each_world = lambda work, *others: timed(work.__name__, each_world, work, *others)
    for _ in range(PROFILED_SOLVES):
        timed("all", solve)
    whole = seconds.pop("all")
    seconds["the rest"] = whole - sum(seconds.values())
    return {name: each / whole for name, each in seconds.items()}
