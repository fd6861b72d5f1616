"""Block products and Krylov solves against PETSc, with SciPy and our own float64 beside them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

import blocksolve as bs
from bench import problems
from bench.accuracy import KRYLOV_TOLERANCE, int8_product_check, product_check, residual_check
from bench.cpu import ceilings, petsc_peer
from bench.cpu.petsc_peer import Ranks
from bench.cpu.race import US, Contestant
from bench.sizes import MODES

# Every contestant's `gmres` restarts after this many iterations, which is SciPy's default and ours.
RESTART = 20


class System(NamedTuple):
    A: sp.bsr_array
    b: np.ndarray
    ranks: Ranks | None


class Answer(NamedTuple):
    x: np.ndarray
    counts: dict[str, int]


@pytest.fixture(scope="module")
def systems(stored: Callable, tmp_path_factory: Any) -> Iterator[Callable[[str], System]]:
    """Give a named system, and keep it and its ranks until another is asked for."""
    held: dict[str, System] = {}

    def system(name: str) -> System:
        if name not in held:
            held.clear()
            running.close()
            A, ranks = sp.load_npz(stored(name)), None
            b = problems.vectors(A.shape[0])
            if petsc_peer.installed():
                ranks = Ranks(stored(name), b, bs.get_num_threads(), tmp_path_factory.mktemp(name))
                running.callback(ranks.close)
            held[name] = System(A, b, ranks)
        return held[name]

    with contextlib.ExitStack() as running:
        yield system


@pytest.mark.parametrize("problem", ["euler"])
def test_product(race: Callable, record: Callable, systems: Callable, problem: str) -> None:
    """One race gives a row for int8 and a row for float64."""
    matrix, x, ranks = systems(problem)
    A, Q, y = bs.BSR(matrix), bs.quantize(matrix), np.empty_like(x)
    check, spoil = product_check(matrix, x), partial(y.fill, np.nan)
    ours = Contestant(US, partial(Q.matvec, x, out=y), int8_product_check(matrix, x), spoil)
    peers = [
        Contestant("float64", partial(A.matvec, x, out=y), check, spoil),
        Contestant("scipy", lambda: matrix @ x, check, counted=not ranks),
    ]
    if ranks:
        # Waking the ranks leaves them cold, so each of their turns opens with an untimed call.
        product = partial(ranks.run, "product")
        peers.append(Contestant("petsc", product, check, clock=ranks.seconds, warms_up=True))
    figures = race(ours, peers)
    exact = figures.pop("float64")
    record("product64", figures | {US: exact}, ceilings.multiplying(matrix, A.nbytes), n=len(x))
    record("product", figures, ceilings.multiplying(matrix, Q.nbytes), n=len(x))
    nbytes = {US: Q.nbytes, "float64": A.nbytes}
    record("bytes", {name: {"value": v, "counted": True} for name, v in nbytes.items()}, n=len(x))


@pytest.mark.parametrize("problem", ["poisson3d", "solid"])
def test_scalar_product(race: Callable, record: Callable, systems: Callable, problem: str) -> None:
    matrix, x, ranks = systems(problem)
    A, y, check = bs.CSR(matrix), np.empty_like(x), product_check(matrix, x)
    ours = Contestant(US, partial(A.matvec, x, out=y), check, partial(y.fill, np.nan))
    peers = [Contestant("scipy", lambda: matrix @ x, check, counted=not ranks)]
    if ranks:
        product = partial(ranks.run, "product")
        peers.append(Contestant("petsc", product, check, clock=ranks.seconds, warms_up=True))
    record("product_csr", race(ours, peers), ceilings.multiplying(matrix, A.nbytes), n=len(x))


@pytest.mark.parametrize(
    ("method", "problem"), [("bicgstab", "euler"), ("gmres", "euler"), ("cg", "springs")]
)
def test_method(
    race: Callable,
    record: Callable,
    systems: Callable,
    pytestconfig: Any,
    method: str,
    problem: str,
) -> None:
    """Each call starts from an assembled matrix, so all set-up is timed, and quantizing too."""
    A, b, ranks = systems(problem)
    check, counts = residual_check(A, b), {}
    small = MODES["tiny"].block_matrices()[problem]()

    def enter(name: str, solve: Callable[..., Answer], **options: Any) -> Contestant:
        def judge(answer: Answer) -> float:
            counts[name] = answer.counts
            return check(answer.x)

        if name != "petsc":  # a small solve loads the kernels, which spares a long untimed one
            solve(method, small, problems.vectors(small.shape[0]))
        return Contestant(name, partial(solve, method, A, b), judge, **options)

    if ranks:
        peers = [enter("petsc", partial(_petsc, ranks), clock=ranks.seconds)]
    else:
        peers = [enter("scipy", _scipy)]
    if pytestconfig.option.all_peers or not pytestconfig.option.brief:
        peers.append(enter("float64", _ours, counted=False, once=True))
    if ranks and pytestconfig.option.all_peers:
        peers.append(enter("scipy", _scipy, counted=False, once=True))
    figures = race(enter(US, _int8), peers)
    products = ceilings.PRODUCTS_PER_ITERATION[method] * counts[US]["iterations"]
    work = ceilings.multiplying(A, bs.quantize(A).nbytes, products)
    record(method, {name: figures[name] | counts[name] for name in figures}, work, n=len(b))


def _ours(method: str, A: Any, b: np.ndarray) -> Answer:
    options = {"restart": RESTART} if method == "gmres" else {}
    result = getattr(bs, method)(A, b, M=bs.jacobi(A), rtol=KRYLOV_TOLERANCE, **options)
    counts = {"iterations": result.iterations, "exact_iterations": result.exact_iterations}
    return Answer(result.x, counts)


def _int8(method: str, A: sp.bsr_array, b: np.ndarray) -> Answer:
    return _ours(method, bs.quantize(A), b)


def _petsc(ranks: Ranks, method: str, *_: Any) -> Answer:
    x = ranks.run(method, rtol=KRYLOV_TOLERANCE, restart=RESTART)
    return Answer(x, {"iterations": ranks.reply["iterations"]})


def _scipy(method: str, A: sp.bsr_array, b: np.ndarray) -> Answer:
    calls: list[None] = []
    options = {"callback_type": "pr_norm", "restart": RESTART} if method == "gmres" else {}
    solve, M = getattr(scipy.sparse.linalg, method), problems.block_jacobi(A)
    x, _ = solve(A, b, rtol=KRYLOV_TOLERANCE, M=M, callback=lambda _: calls.append(None), **options)
    return Answer(x, {"iterations": len(calls)})
