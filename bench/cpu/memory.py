"""The peak memory of one solver's analysis, factorization and solve. Linux with glibc only.

`python -m bench.cpu.memory SOLVER MATRIX.npz` prints the rise of the peak resident set over its
level after the imports, the loading of the matrix, and a warm-up that loads the solver's code.
The suite forks each measurement from a server that has done the slow part of that, loading Numba.
"""

import ctypes
import gc
import json
import multiprocessing
import platform
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgWarning

from bench import problems
from bench.accuracy import solution_check
from bench.cpu.solvers import Blocksolve, Solver
from bench.cpu.sparse_peers import Cholmod

SOLVERS: list[type[Solver]] = [Blocksolve, Cholmod]

_CLEAR_REFS = Path("/proc/self/clear_refs")
_RESET_PEAK = "5"


def measurable() -> bool:
    return platform.libc_ver()[0] == "glibc" and _CLEAR_REFS.exists()


def measure(solver: type[Solver], matrix: Path) -> dict[str, Any]:
    """A solver's figures, from a new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.cpu.preload"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure_here, solver, matrix).result()


def reset_peak() -> int:
    """Hand free memory back to the system, forget the peak, and return the resident bytes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    _CLEAR_REFS.write_text(_RESET_PEAK)
    return _status_bytes("VmRSS")


def peak() -> int:
    """The most resident bytes since `reset_peak`."""
    return _status_bytes("VmHWM")


def _measure_here(kind: type[Solver], matrix: Path) -> dict[str, Any]:
    warnings.simplefilter("ignore", LinAlgWarning)
    A = sp.load_npz(matrix)
    solver, b = kind(sp.tril(A, format="csc")), problems.vectors(A.shape[0])
    warm_up(kind)
    level = reset_peak()
    solver.factor()
    x = solver.solve(b)
    rise = peak() - level
    return {"value": max(rise, 0), "error": solution_check(A, b)(x), "counted": True}


def warm_up(kind: type[Solver]) -> None:
    """Solve small matrices of each class: diagonal, thin, dense and supernodal."""
    dense = problems.dense_batch(1, 12)[0]
    classes = [sp.eye_array(9), problems.poisson(300), dense, problems.springs(6, 6, 6)]
    classes += [problems.poisson(20), dense[:3, :3]] * 8  # equal blocks have kernels of their own
    matrix = sp.block_diag(classes, format="csr")
    mixed = np.roll(np.arange(matrix.shape[0]), 1)  # and so do blocks whose rows lie apart
    lower = sp.tril(matrix[mixed][:, mixed], format="csc")
    for ordering in (None, "metis") if find_spec("pymetis") else (None,):
        solver = kind(lower, ordering)
        solver.factor()
        solver.solve(problems.vectors(lower.shape[0]))
        solver.release()


def _status_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))


if __name__ == "__main__":
    chosen = {kind.name: kind for kind in SOLVERS}[sys.argv[1]]
    print(json.dumps(_measure_here(chosen, Path(sys.argv[2]))))
