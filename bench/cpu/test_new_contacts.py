"""A mesh whose contacts are new at every step, against steps whose plans were made beforehand."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import solution_check
from bench.cpu.race import US, Contestant
from bench.sizes import MODES, Sizes
from blocksolve.direct.factor import Factor

STEPS, CONTACTS = 20, 50
MESHES = {"small_cloth": (40, 40), "cloth": (100, 100), "solid": (12, 12, 12)}
REHEARSED_STEPS, REHEARSED_SHRINKAGE = 2, 4  # the second divides each side
NEAR = 3  # a near contact spans at most this many nodes along each axis


def with_contacts(A: sp.csr_array, shape: tuple[int, ...], near: bool, seed: int) -> sp.bsr_array:
    """The mesh, with springs between random nodes, in 3×3 blocks."""
    rng = np.random.default_rng(seed)
    tails, heads = rng.integers(shape, size=(2, CONTACTS, len(shape)))
    if near:
        heads = tails + rng.integers(-NEAR, NEAR + 1, tails.shape)
    nodes = sp.eye_array(A.shape[0] // 3, format="csr")
    tail, head = (nodes[np.ravel_multi_index(ends.T, shape, "clip")] for ends in (tails, heads))
    springs = sp.kron((head - tail).T @ (head - tail), 10 * (1 + np.eye(3)), format="csr")
    return (A + springs).tobsr((3, 3)).sorted_indices()


@pytest.mark.parametrize("reach", ["near", "far"])
@pytest.mark.parametrize("mesh", MESHES)
def test_new_contacts(
    race: Callable, record: Callable, sizes: Sizes, mesh: str, reach: str
) -> None:
    """A call is all the steps. Ours starts from the bare mesh's plan, so its searches count."""
    shape, count = MESHES[mesh], STEPS
    if sizes != MODES["full"]:
        shape, count = tuple(side // REHEARSED_SHRINKAGE for side in shape), REHEARSED_STEPS
    A = problems.springs(*shape)
    steps = [with_contacts(A, shape, reach == "near", seed) for seed in range(count)]
    b, bare = problems.vectors(A.shape[0]), A.tobsr((3, 3)).sorted_indices()
    checks = [solution_check(step.tocsr(), b) for step in steps]
    factors: list[Factor] = []
    seconds: list[float] = []

    def start() -> None:
        factors[:] = [bs.factor(bare)]

    def follow() -> Factor:
        for step in steps:
            factors[0].refactor(step)
        return factors[0]

    def refactor_alone(step: sp.bsr_array) -> np.ndarray:
        F = bs.factor(step)
        begin = time.perf_counter()
        F.refactor(step.data)
        seconds.append(time.perf_counter() - begin)
        return F.solve(b)

    def plan_each() -> list[np.ndarray]:
        return [refactor_alone(step) for step in steps]

    def check_each(solutions: list[np.ndarray]) -> float:
        return max(check(x) for check, x in zip(checks, solutions, strict=True))

    start()
    check_each([factors[0].refactor(step).solve(b) for step in steps])  # a timed run is the same
    ours = Contestant(US, follow, lambda F: checks[-1](F.solve(b)), start)
    peer = Contestant("planned", plan_each, check_each, seconds.clear, clock=partial(sum, seconds))
    record("new_contacts", race(ours, [peer]), n=A.shape[0], contacts=CONTACTS, steps=count)
