"""The rest of an engine's step: masks, `schur` and assembly, each against the plain way."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import agreement_check, solution_check
from bench.cpu import ceilings
from bench.cpu.race import US, Contestant
from bench.sizes import Sizes


@pytest.mark.parametrize("problem", ["contiguous", "random"])
def test_where(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    """`refactor` of a tenth of the humanoids, against that of them all."""
    M, tenth = robots.humanoids(sizes.worlds), sizes.worlds // 10
    b = problems.vectors(sizes.worlds, M.n)
    check = solution_check(M, b)
    mask = np.roll(np.arange(sizes.worlds) < tenth, sizes.worlds // 3)
    if problem == "random":
        np.random.default_rng(0).shuffle(mask)

    def enter(name: str, where: np.ndarray | None) -> Contestant:
        F, values = bs.factor(bs.CSR(tuple(M), uplo="L")), M.values.copy()
        chosen = np.ones_like(mask) if where is None else where
        scale = np.ones((sizes.worlds, 1))

        def stale() -> None:
            """Change every world, so that one wrongly kept or wrongly factored fails the check."""
            scale[chosen] = 2 if scale.max() != 2 else 4
            np.multiply(M.values, scale.max(), out=values)

        call = partial(F.refactor, values, where=where)
        return Contestant(name, call, lambda _: check(F.solve(b) * scale), stale)

    plan = bs.analyze(bs.CSR(tuple(M), uplo="L"))
    work = ceilings.factoring(plan, len(M.indices), tenth)
    record("where", race(enter(US, mask), [enter("all", None)]), work, n=M.n, worlds=len(b))


@pytest.mark.parametrize("problem", ["body"])
def test_schur(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    """The rival is our own solve for `Jᵀ`, made dense beforehand, without the product with `J`."""
    A, J = problems.springs(*[sizes.body] * 3), problems.contacts(sizes.body, sizes.contacts)
    F, columns = bs.factor(A), J.T.toarray(order="C")
    check, x = solution_check(A, columns), F.solve(columns)
    check(x)
    exact = J @ x
    out = np.empty_like(exact)
    ours = Contestant(
        US, partial(F.schur, J, out=out), agreement_check(exact), partial(out.fill, np.nan)
    )
    peer = Contestant("solve", partial(F.solve, columns, out=x), check, partial(x.fill, np.nan))
    record("schur", race(ours, [peer]), n=A.shape[0], contacts=sizes.contacts)


@pytest.mark.parametrize("problem", ["triangles"])
def test_assemble(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    """A cloth. SciPy's rows and columns are made beforehand, as our assembler is."""
    triangles, matrices = problems.cloth_elements(sizes.cloth)
    coo_route = problems.coo_assembler(triangles, matrices, blocksize=3)
    exact, assembler = coo_route(), bs.Assembler(sizes.cloth**2, triangles, blocksize=3)
    A, probe = assembler.assemble(matrices), problems.vectors(exact.shape[0])
    check = agreement_check(exact @ probe)
    call, spoil = partial(assembler.assemble, matrices, out=A), partial(A.data.fill, np.nan)
    ours = Contestant(US, call, lambda A: check(_as_scipy(A) @ probe), spoil)
    peer = Contestant("scipy", coo_route, lambda A: check(A @ probe))
    work = ceilings.Work(matrices.size, matrices.nbytes + A.data.nbytes)
    record("assemble", race(ours, [peer]), work, n=exact.shape[0])


def _as_scipy(A: bs.BSR) -> sp.bsr_array:
    return sp.bsr_array((A.data, A.indices, A.indptr), shape=A.shape)
