"""The peak memory of one solver's analysis, factorization and solve. Linux with glibc only.

`python -m bench.cpu.memory SOLVER MATRIX.npz` prints the rise of the peak resident set over its
level after the imports, the loading of the matrix, and a warm-up that loads the solver's code.
The suite forks each measurement from a server that has done the slow part of that, loading Numba.
"""

import contextlib
import ctypes
import gc
import json
import multiprocessing
import platform
import sys
import warnings
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgWarning

from bench import problems
from bench.accuracy import solution_check
from bench.cpu import apart
from bench.cpu.race import US
from bench.cpu.solvers import Blocksolve, Solver
from bench.cpu.sparse_peers import Cholmod

_CLEAR_REFS = Path("/proc/self/clear_refs")
_RESET_PEAK = "5"


def measurable() -> bool:
    return platform.libc_ver()[0] == "glibc" and _CLEAR_REFS.exists()


def compare(kinds: list[type[Solver]], matrix: Path) -> dict[str, Any]:
    """Each solver's figures by name, from a new process. Only a peer may fail."""

    def call(*job: Any) -> dict[str, Any]:
        with contextlib.closing(apart.Process("forkserver")) as process:
            return process.call(*job)

    multiprocessing.set_forkserver_preload(["bench.cpu.preload"])
    figures = {kind.name: apart.first_good_way(call, _measure_here, kind, matrix) for kind in kinds}
    assert "failed" not in figures[US], figures[US]
    return figures


def reset_peak() -> int:
    """Hand free memory back to the system, forget the peak, and return the resident bytes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    _CLEAR_REFS.write_text(_RESET_PEAK)
    return _status_bytes("VmRSS")


def peak() -> int:
    """The most resident bytes since `reset_peak`."""
    return _status_bytes("VmHWM")


def _measure_here(kind: type[Solver], way: str, matrix: Path) -> dict[str, Any]:
    warnings.simplefilter("ignore", LinAlgWarning)
    A = sp.load_npz(matrix)
    solver, b = kind(A, way=way), problems.vectors(A.shape[0])
    warm_up(kind, way)
    level = reset_peak()
    solver.factor()
    x = solver.solve(b)
    rise = peak() - level
    return {"value": max(rise, 0), "error": solution_check(A, b)(x), "counted": True}


def warm_up(kind: type[Solver], way: str = "plain") -> None:
    """Solve small matrices of each class: diagonal, thin, dense and supernodal."""
    dense = problems.dense_batch(1, 12)[0]
    classes = [sp.eye_array(9), problems.poisson(300), dense, problems.springs(6, 6, 6)]
    classes += [problems.poisson(20), dense[:3, :3]] * 8  # equal blocks have kernels of their own
    matrix = sp.block_diag(classes, format="csr")
    mixed = np.roll(np.arange(matrix.shape[0]), 1)  # and so do blocks whose rows lie apart
    samples = [matrix[mixed][:, mixed].sorted_indices()]
    if kind.general:  # one whose diagonal will do for pivots, and one whose rows must be matched
        samples = [sp.csr_array(samples[0] + sp.tril(samples[0]) / 8)]
        samples.append(sp.block_diag([samples[0], problems.poisson(9, 9)[::-1]], format="csr"))
    for A, ordering in product(samples, (None, "metis") if find_spec("pymetis") else (None,)):
        solver = kind(A, ordering, way)
        solver.factor()
        solver.solve(problems.vectors(A.shape[0]))
        solver.release()


def _status_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))


if __name__ == "__main__":
    chosen = {kind.name: kind for kind in (Blocksolve, Cholmod)}[sys.argv[1]]
    print(json.dumps(_measure_here(chosen, "plain", Path(sys.argv[2]))))
