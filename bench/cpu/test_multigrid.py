"""`cg` with `amg` against PETSc's GAMG and hypre's BoomerAMG, and against itself."""

import contextlib
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems, solids
from bench.accuracy import KRYLOV_TOLERANCE, residual_check
from bench.cpu import petsc_peer
from bench.cpu.race import US, Contestant
from bench.sizes import Sizes


class Mesh(NamedTuple):
    """A solid is in 3×3 blocks."""

    A: Any
    points: np.ndarray | None
    b: np.ndarray

    def solve(self, A: Any, P: Any = None) -> Any:
        P = bs.amg(A, coordinates=self.points) if P is None else P
        return bs.cg(A, self.b, M=P, rtol=KRYLOV_TOLERANCE)


@pytest.fixture(scope="module")
def large(request: pytest.FixtureRequest, sizes: Sizes) -> Mesh:
    A, points = sizes.large_meshes()[request.param]()
    A = A if points is None else A.tobsr((3, 3)).sorted_indices()
    return Mesh(A, points, problems.vectors(A.shape[0]))


@pytest.mark.skipif(not petsc_peer.installed(), reason="needs PETSc")
def test_amg_solve(race: Callable, record: Callable, tmp_path: Path, large: Mesh) -> None:
    """A peer stops on its own estimate, so its true residual may be a little over the goal."""
    (A, points, b), iterations = large, {}
    check, roughly = residual_check(A, b), residual_check(A, b, 10 * KRYLOV_TOLERANCE)
    sp.save_npz(tmp_path / "A.npz", A, compressed=False)
    if points is not None:
        np.save(tmp_path / "points.npy", points)

    def judge(name: str, result: Any) -> float:
        iterations[name] = result.iterations if name == US else ranks.reply["iterations"]
        return check(result.x) if name == US else roughly(result)

    ranks = petsc_peer.Ranks(tmp_path / "A.npz", b, bs.get_num_threads(), tmp_path)
    with contextlib.closing(ranks):
        run = partial(ranks.run, rtol=KRYLOV_TOLERANCE)
        peers = [
            Contestant(name, partial(run, name), partial(judge, name), clock=ranks.seconds)
            for name in ("gamg", "boomeramg")
        ]
        for peer in peers:
            peer.take_first_turn()
        max(peers, key=lambda peer: min(peer.seconds)).once = True
        figures = race(Contestant(US, partial(large.solve, A), partial(judge, US)), peers)
    counted = {name: figures[name] | {"iterations": iterations[name]} for name in figures}
    record("amg_solve", counted, n=len(b))


def test_amg_refactor(race: Callable, record: Callable, large: Mesh) -> None:
    """A cycle's bits depend only on the values, so each timed set-up must give the first one's."""
    A, points, b = large
    P = bs.amg(A, coordinates=points)
    first = P @ b

    def check(made: Any) -> float:
        assert np.array_equal(made @ b, first)
        return 0.0

    P.refactor(A.data)
    peer = Contestant("setup", partial(bs.amg, A, coordinates=points), check)
    record(
        "amg_refactor", race(Contestant(US, partial(P.refactor, A.data), check), [peer]), n=len(b)
    )


def test_amg_int8(race: Callable, record: Callable, large: Mesh) -> None:
    """The solve alone."""
    A, points, b = large
    check = residual_check(A, b)
    ours, peer = (
        Contestant(
            name, partial(large.solve, B, bs.amg(B, coordinates=points)), lambda r: check(r.x)
        )
        for name, B in ((US, bs.quantize(A)), ("float64", A))
    )
    record("amg_int8", race(ours, [peer]), n=len(b))


@pytest.mark.once
def test_amg_memory(record: Callable, large: Mesh) -> None:
    """What the hierarchy holds after a cycle, with its vectors."""
    A = bs.CSR(large.A) if large.points is None else bs.BSR(large.A)
    bs.amg(A, coordinates=large.points) @ large.b  # loads the kernels
    tracemalloc.start()
    (P := bs.amg(A, coordinates=large.points)) @ large.b
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    sizes = {US: held, "matrix": A.nbytes}
    figures = {name: {"value": size, "counted": True} for name, size in sizes.items()}
    record("amg_memory", figures, n=P.shape[0])


@pytest.mark.parametrize("workload", ["amg_first", "amg_step"])
@pytest.mark.parametrize(
    "problem",
    [f"{family}-{part}" for family in ("square", "cube", "beam") for part in (8, 4, 2, 1)],
)
def test_amg_or_factor(
    race: Callable, record: Callable, sizes: Sizes, problem: str, workload: str
) -> None:
    """From what size `cg` with `amg` beats our own factor: at first, and with new values."""
    family, part = problem.split("-")
    side = max(getattr(sizes, family) // int(part), 2)
    if family == "beam":
        A, points = solids.cantilever(6 * side, side, side)
        A = A.tobsr((3, 3)).sorted_indices()
    else:
        A, points = problems.poisson(*([2 * side] * 2 if family == "square" else [side] * 3)), None
    mesh = Mesh(A, points, b := problems.vectors(A.shape[0]))
    check = residual_check(A, b)
    if workload == "amg_first":
        ours = Contestant(US, lambda: mesh.solve(A).x, check)
        peer = Contestant("factor", lambda: bs.factor(A).solve(b), check, prepare=bs.cache_clear)
    else:
        P, F = bs.amg(A, coordinates=points), bs.factor(A)
        ours = Contestant(US, lambda: mesh.solve(A, P.refactor(A.data)).x, check)
        peer = Contestant("factor", partial(F.factor_solve, A.data, b), check)
    record(workload, race(ours, [peer]), n=len(b))
