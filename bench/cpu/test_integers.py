"""Krylov solves with a quantized matrix against our own with the exact one. Set-up is left out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest

import blocksolve as bs
from bench import problems, solids
from bench.accuracy import KRYLOV_TOLERANCE, residual_check
from bench.cpu.race import US, Contestant
from bench.sizes import MODES, Sizes

# A matrix on which the exact solve takes longer is left out.
MOST_ITERATIONS = 2000


def real_systems(sizes: Sizes) -> dict[str, tuple[str, Callable[[], Any]]]:
    """A method and a builder, by name. The flows are on SU2's meshes."""
    side = sizes.beam // 2
    systems = {"beam": ("cg", lambda: solids.cantilever(6 * side, side, side)[0].tobsr((3, 3)))}
    if sizes.corpus:
        for method, folder in ("cg", "spd"), ("bicgstab", "nonsym"):
            systems |= {k: (method, load) for k, load in problems.corpus_matrices(folder).items()}
        for path in problems.corpus_files("meshes"):
            if path.stem.startswith("su2"):
                systems[path.stem] = "bicgstab", partial(problems.euler_on_mesh, path)
    return systems


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "system" in metafunc.fixturenames:
        systems = real_systems(MODES[metafunc.config.option.mode])
        metafunc.parametrize("system", systems.values(), ids=list(systems))


def test_int8_real(race: Callable, record: Callable, system: tuple[str, Callable]) -> None:
    _race(race, record, "int8_real", system[0], system[1]())


@pytest.mark.parametrize("problem", ["euler"])
def test_int8_flow(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    _race(race, record, "int8_flow", "bicgstab", sizes.block_matrices()[problem]())


def _race(race: Callable, record: Callable, workload: str, method: str, A: Any) -> None:
    b, Q, iterations = A @ problems.vectors(A.shape[0]), bs.quantize(A), {}
    check = residual_check(A, b)
    try:
        M = bs.jacobi(Q)
    except np.linalg.LinAlgError:
        M = bs.ilu0(A)

    def enter(name: str, matrix: Any, maxiter: int) -> Contestant:
        def judge(result: Any) -> float:
            iterations[name] = result.iterations
            return check(result.x)

        solver = bs.KrylovSolver(matrix, method, M=M, rtol=KRYLOV_TOLERANCE, maxiter=maxiter)
        return Contestant(name, partial(solver.solve, b), judge)

    peer = enter("float64", A, MOST_ITERATIONS)
    if not peer.call().converged:
        pytest.skip("the exact solve does not converge")
    figures = race(enter(US, Q, 2 * MOST_ITERATIONS), [peer])
    counted = {name: figures[name] | {"iterations": iterations[name]} for name in figures}
    record(workload, counted, n=len(b))
