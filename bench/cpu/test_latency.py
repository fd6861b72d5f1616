"""What a small job waits for: one humanoid from Python and from Numba, and a first answer."""

import compileall
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import cg, splu, spsolve

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import KRYLOV_TOLERANCE, residual_check, solution_check
from bench.cpu.batch_peers import MujocoLoop
from bench.cpu.race import US, Contestant

# One call takes microseconds, so a sample is this many in a row.
FEW_CALLS, CALLS, COMPILED_CALLS = 10, 100, 1000
# The imports are timed this many times before our one process with an empty cache, and after it.
IMPORTS_EACH_SIDE = 2

SMALL = {
    "humanoid": lambda: sp.csc_array(robots.humanoids(1).dense()[0]),
    "mesh": lambda: problems.poisson(40, 40),
}
NEW_PATTERNS = {
    "grid100": lambda: problems.poisson(10, 10),
    "cloth300": lambda: problems.springs(10, 10),
    "grid1000": lambda: problems.poisson(32, 31),
    "cube1000": lambda: problems.poisson(10, 10, 10),
}
IMPORTS = "import numba, scipy.sparse.linalg"
FIRST_ANSWER = """
import sys, numpy, scipy.sparse, blocksolve
A = scipy.sparse.load_npz(sys.argv[1])
sys.stdout.buffer.write(blocksolve.factor(A).solve(numpy.ones(A.shape[0])).tobytes())
"""


@pytest.mark.parametrize("problem", NEW_PATTERNS)
def test_small_first(race: Callable, record: Callable, problem: str) -> None:
    A = NEW_PATTERNS[problem]()
    b = problems.vectors(FEW_CALLS, A.shape[0])

    def first_answer(side: np.ndarray) -> np.ndarray:
        bs.cache_clear()
        return bs.factor(A).solve(side)

    calls = {
        US: lambda: [first_answer(side) for side in b],
        "spsolve": lambda: [spsolve(A, side) for side in b],
    }
    record("small_first", _race_calls(race, calls, A, b), n=A.shape[0])


@pytest.mark.parametrize("problem", ["chain"])
def test_small_cg(race: Callable, record: Callable, problem: str) -> None:
    A, b = problems.poisson(30) + sp.eye_array(30, format="csr"), problems.vectors(CALLS, 30)
    calls = {
        US: lambda: [bs.cg(A, side, rtol=KRYLOV_TOLERANCE).x for side in b],
        "scipy_cg": lambda: [cg(A, side, rtol=KRYLOV_TOLERANCE)[0] for side in b],
    }
    record("small_cg", _race_calls(race, calls, A, b, checker=residual_check), n=30)


@pytest.mark.parametrize("problem", ["humanoid"])
def test_cache_hit(race: Callable, record: Callable, problem: str) -> None:
    A = SMALL[problem]()
    b = problems.vectors(CALLS, A.shape[0])
    sides = list(b)
    calls = {
        US: lambda: [bs.factor(A).solve(side) for side in sides],
        "splu": lambda: [splu(A).solve(side) for side in sides],
    }
    record("cache_hit", _race_calls(race, calls, A, b), n=A.shape[0])


@pytest.mark.parametrize("problem", ["humanoid"])
def test_ready_factor(race: Callable, record: Callable, problem: str) -> None:
    A = SMALL[problem]()
    b = problems.vectors(CALLS, A.shape[0])
    F, LU, x = bs.factor(A), splu(A), np.empty_like(b)
    pairs = list(zip(b, x, strict=True))
    calls = {
        US: lambda: [F.solve(side, out=out) for side, out in pairs],
        "splu": lambda: [LU.solve(side) for side, _ in pairs],
    }
    record("ready_factor", _race_calls(race, calls, A, b, partial(x.fill, np.nan)), n=A.shape[0])


@pytest.mark.parametrize("problem", ["humanoid"])
def test_native_step(race: Callable, record: Callable, problem: str) -> None:
    _race_compiled(race, record, "native_step", factors=True)


@pytest.mark.parametrize("problem", ["humanoid"])
def test_native_solve(race: Callable, record: Callable, problem: str) -> None:
    _race_compiled(race, record, "native_solve", factors=False)


@pytest.mark.parametrize("problem", SMALL)
def test_start_warm(race: Callable, record: Callable, tmp_path: Path, problem: str) -> None:
    A = SMALL[problem]()
    bs.factor(A).solve(np.ones(A.shape[0]))  # puts the kernels on disk
    record("start_warm", race(_new_process(A, tmp_path), [_imports()]), n=A.shape[0])


@pytest.mark.once
@pytest.mark.parametrize("problem", SMALL)
def test_start_cold(record: Callable, pytestconfig: Any, tmp_path: Path, problem: str) -> None:
    if problem != "humanoid" and pytestconfig.option.mode != "full":
        pytest.skip("one compilation from nothing is enough for a short run")
    A, cache = SMALL[problem](), tmp_path / "kernels"
    ours, peer = _new_process(A, tmp_path, NUMBA_CACHE_DIR=str(cache)), _imports()
    for contestant in [*[peer] * IMPORTS_EACH_SIDE, ours, *[peer] * IMPORTS_EACH_SIDE]:
        contestant.take_turn()
    assert any(cache.rglob("*.nbc")), "the process did not compile into the empty cache"
    record("start_cold", {each.name: each.figures() for each in (ours, peer)}, n=A.shape[0])


def _race_compiled(race: Callable, record: Callable, workload: str, factors: bool) -> None:
    pytest.importorskip("mujoco")
    M = robots.humanoids(1)
    b = problems.vectors(COMPILED_CALLS, M.n)
    x, h = np.empty_like(b), bs.factor(bs.CSR((M.values[0], *M[1:]), uplo="L")).native()
    (peer := MujocoLoop(M, b, x, 1)).repeat_first_world(factors=True)
    calls = {
        US: partial(_step_each, h, M.values[0], b, x, factors),
        "mujoco": partial(peer.repeat_first_world, factors),
    }
    record(
        workload, _race_calls(race, calls, SMALL["humanoid"](), b, partial(x.fill, np.nan)), n=M.n
    )


@numba.njit(nogil=True)
def _step_each(h: Any, values: np.ndarray, b: np.ndarray, x: np.ndarray, factors: bool) -> Any:
    for k in range(len(b)):
        if factors:
            h.factor_solve(values, b[k], x[k])
        else:
            h.solve(b[k], x[k])
    return x


def _race_calls(
    race: Callable,
    calls: dict[str, Callable],
    A: Any,
    b: np.ndarray,
    *prepare: Callable,
    checker: Callable = solution_check,
) -> dict[str, Any]:
    """Race functions that solve for each row of `b`, and give the figures of one solve."""
    check = checker(A, b.T)
    ours, peer = (
        Contestant(name, call, lambda answers: check(np.transpose(answers)), *prepare)
        for name, call in calls.items()
    )
    figures = race(ours, [peer])
    for figure in figures.values():
        figure["value"] /= len(b)
        figure["samples"] = [seconds / len(b) for seconds in figure["samples"]]
    return figures


def _new_process(A: Any, folder: Path, **variables: str) -> Contestant:
    # As pip does, and did for the peer. With PYTHONDONTWRITEBYTECODE, importing would not.
    compileall.compile_dir(Path(bs.__file__).parent, quiet=2)
    path, check = folder / "matrix.npz", solution_check(A, np.ones(A.shape[0]))
    sp.save_npz(path, A, compressed=False)
    command = [sys.executable, "-c", FIRST_ANSWER, str(path)]
    call = partial(subprocess.check_output, command, env=os.environ | variables)
    return Contestant(US, call, lambda output: check(np.frombuffer(output)))


def _imports() -> Contestant:
    """It has no answer to check, and raises if it fails."""
    call = partial(subprocess.check_call, [sys.executable, "-c", IMPORTS])
    return Contestant("imports", call, lambda _: 0.0)
