"""`ilu0` against PETSc's. That has one rank, since on several it would be another operator."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import agreement_check
from bench.cpu import petsc_peer
from bench.cpu.race import US, Contestant


@pytest.mark.skipif(not petsc_peer.installed(), reason="needs PETSc")
@pytest.mark.parametrize("work", ["ilu0_setup", "ilu0_apply"])
@pytest.mark.parametrize("problem", ["poisson3d", "solid", "springs", "euler"])
def test_ilu0(
    race: Callable, record: Callable, stored: Callable, tmp_path: Path, problem: str, work: str
) -> None:
    """Set-up starts from SciPy's matrix, so it includes checking the pattern. PETSc's does not."""
    A = sp.load_npz(stored(problem))
    P, b = bs.ilu0(A), problems.vectors(A.shape[0])
    with contextlib.closing(petsc_peer.Ranks(stored(problem), b, 1, tmp_path)) as ranks:
        check, x = agreement_check(ranks.run("ilu0_setup")), np.empty_like(b)
        if work == "ilu0_setup":
            ours = Contestant(US, partial(bs.ilu0, A), lambda made: check(made @ b))
        else:
            ours = Contestant(US, partial(P.solve, b, out=x), check, partial(x.fill, np.nan))
        peer = Contestant(
            "petsc", partial(ranks.run, work), check, clock=ranks.seconds, warms_up=True
        )
        record(work, race(ours, [peer]), n=len(b))
