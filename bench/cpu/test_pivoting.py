"""Sparse LU and indefinite solves against PARDISO, MUMPS and SuperLU."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench.cpu import apart, memory, solvers
from bench.cpu.solvers import BlocksolveLDL, BlocksolveLU, Solver
from bench.cpu.sparse_peers import LDL_PEERS, LU_PEERS, MOST_SLOW_FLOPS


@pytest.fixture(scope="module")
def processes() -> Iterator[dict[str, apart.Process]]:
    """One for each peer, by name."""
    started: dict[str, apart.Process] = defaultdict(apart.Process)
    yield started
    for process in started.values():
        process.close()


@pytest.fixture
def contest(
    race: Callable, record: Callable, processes: dict, pytestconfig: pytest.Config
) -> Callable[..., None]:
    def run(workload: str, entry: apart.Entry, kind: type[Solver], matrix: Path) -> None:
        A = sp.load_npz(matrix)
        kinds, sizes = _field(LU_PEERS if kind.general else LDL_PEERS, A, pytestconfig)
        ours = kind(A)
        ours.factor()
        peers = [apart.Peer(processes[peer.name], peer, entry, matrix) for peer in kinds]
        record(workload, race(entry(ours, A), peers), **sizes)
        ours.release()

    return run


def test_lu_refactor(contest: Callable, stored: Callable, nonsymmetric: str) -> None:
    contest("lu_refactor", solvers.refactoring, BlocksolveLU, stored(nonsymmetric))


def test_lu_first(contest: Callable, stored: Callable, nonsymmetric: str) -> None:
    contest("lu_first", solvers.first_answer, BlocksolveLU, stored(nonsymmetric))


def test_sym_step(contest: Callable, stored: Callable, indefinite: str) -> None:
    contest("sym_step", solvers.stepping, BlocksolveLDL, stored(indefinite))


@pytest.mark.once
@pytest.mark.skipif(not memory.measurable(), reason="peak memory is measured on Linux only")
def test_lu_memory(
    record: Callable, stored: Callable, pytestconfig: pytest.Config, nonsymmetric: str
) -> None:
    matrix = stored(nonsymmetric)
    kinds, sizes = _field(LU_PEERS, sp.load_npz(matrix), pytestconfig)
    record("lu_memory", memory.compare([BlocksolveLU, *kinds], matrix), **sizes)


def _field(
    peers: list[type[Solver]], A: sp.csr_array, config: pytest.Config
) -> tuple[list[type[Solver]], dict[str, Any]]:
    """The peers that run on a matrix, and what its row says of it."""
    is_large = bs.analyze(A).flops > MOST_SLOW_FLOPS and not config.option.all_peers
    installed = [kind for kind in peers if kind.installed()]
    left_out = [kind.name for kind in installed if kind.slow and is_large]
    kinds = [kind for kind in installed if kind.name not in left_out]
    return kinds, {"n": A.shape[0], "nnz": A.nnz, "left_out": left_out}
