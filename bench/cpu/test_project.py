"""`assemble(project=True)`, against NumPy's `eigh` and then a plain `assemble`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pytest

import blocksolve as bs
from bench.accuracy import agreement_check
from bench.cpu.race import US, Contestant
from bench.sizes import Sizes
from bench.tetrahedra import neo_hookean, tetrahedra


@pytest.mark.parametrize("problem", ["tetrahedra"])
def test_project(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    """A solid with half of its elements, chosen at random, squeezed until they are indefinite."""
    points, elements = tetrahedra(sizes.cloth**2 // 2)  # 20,000 at full size
    squeezed = np.random.default_rng(0).permutation(len(elements)) % 2 == 0
    matrices = neo_hookean(points[elements], squeezed)
    assembler = bs.Assembler(len(points), elements, blocksize=3)
    A, B = assembler.assemble(matrices), assembler.assemble(matrices)

    def by_eigh() -> bs.BSR:
        values, vectors = np.linalg.eigh(matrices)
        weighted = vectors * np.maximum(values, 0)[:, None]
        return assembler.assemble(weighted @ vectors.swapaxes(1, 2), out=B)

    check = agreement_check(by_eigh().data.copy())
    call = partial(assembler.assemble, matrices, project=True, out=A)
    ours = Contestant(US, call, lambda A: check(A.data), partial(A.data.fill, np.nan))
    peer = Contestant("eigh", by_eigh, lambda B: check(B.data), partial(B.data.fill, np.nan))
    record("project", race(ours, [peer]), n=A.shape[0], elements=len(elements))
