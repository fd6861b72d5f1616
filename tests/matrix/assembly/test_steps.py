"""With `out=`, a second assembly or Hessian has no set-up, and a GPU can record it."""

import gc

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.backends.cuda.direct.test_capture import capture
from tests.oracles import assert_same_bits
from tests.promises.watching import no_set_up
from tests.storage import unsorted_csr
from tests.targets import fetch

NODES, ROWS = 6, 4


class Engine:
    """A step through every call that takes `out=`. `d` must be cast, and J sorted and merged."""

    def __init__(self, target, rng, worlds):
        chain, n = np.arange(NODES - 1)[:, None] + [0, 1], 3 * NODES
        self.asm = bs.Assembler(NODES, chain, blocksize=3, fixed=[0])
        self.K = target.put(rng.random((worlds, NODES - 1, 6, 6)))
        self.forces = target.put(rng.random((worlds, NODES - 1, 6)))
        self.mass = target.put(rng.random(n))
        self.d = target.put(rng.random((worlds, ROWS), np.float32))
        self.J = bs.CSR(unsorted_csr(sp.eye_array(ROWS, n, k=5))).to(target.device)
        shape = worlds, ROWS, 3
        self.rows = target.put(rng.random(shape)), target.put(rng.integers(-1, n, shape))
        self.count = target.put(rng.integers(ROWS + 1, size=worlds))
        self.A = self.f = self.H = self.stack = None

    def step(self):
        self.A = self.asm.assemble(self.K, diagonal=self.mass, out=self.A)
        self.f = self.asm.assemble_vector(self.forces, out=self.f)
        self.H = bs.hessian(self.A, self.J, self.d, out=self.H)
        self.stack = bs.hessian(self.H, self.rows, self.d, count=self.count, out=self.stack)


def test_a_second_step_has_no_set_up(fast_target, rng):
    engine = Engine(fast_target, rng, worlds=3000)
    engine.step()
    with no_set_up():
        engine.step()


def test_a_captured_step_reads_the_values_of_the_moment(cuda_target, rng):
    engine = Engine(cuda_target, rng, worlds=2)
    engine.step()
    graph = capture(cuda_target.xp, engine.step)

    # Neither other patterns nor larger batches may take away what the graph uses.
    bs.hessian(engine.A, sp.eye_array(3 * NODES), np.ones(3 * NODES))
    bs.hessian(engine.H, np.ones((50, 3 * NODES)), np.ones((2, 50)))
    engine.asm.assemble(np.ones((7, NODES - 1, 6, 6)), diagonal=engine.mass)
    gc.collect()

    for array in engine.K, engine.forces, engine.d, engine.J.data:
        cuda_target.overwrite(array, 3 * fetch(array))
    cuda_target.overwrite(engine.count, [ROWS, 1])
    graph.launch()
    replayed = fetch(engine.f), fetch(engine.stack)
    engine.A = engine.f = engine.H = engine.stack = None
    engine.step()
    assert_same_bits(replayed[0], fetch(engine.f))
    assert_same_bits(replayed[1], fetch(engine.stack))


def test_a_new_pattern_cannot_be_made_during_capture(cuda_target):
    A = bs.CSR(np.eye(2)).to(cuda_target.device)

    def step():
        with pytest.raises(ValueError, match=r"capture.*out="):
            A + A
        with pytest.raises(ValueError, match=r"capture.*out="):
            bs.hessian(A, A, [1, 1])

    capture(cuda_target.xp, step)
