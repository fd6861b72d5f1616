"""Masks, floors, indefinite systems, changing patterns and `schur` together, as in an engine."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.constraints import MAKERS, inertia_of
from tests.direct.kinds.test_pivot_floor import altered
from tests.direct.test_changing_patterns import thinned, touching
from tests.direct.test_masks import rows_of
from tests.oracles import assert_close, assert_logdet, assert_same_bits, assert_solves
from tests.problems import SMALL_FAMILIES
from tests.promises.watching import no_set_up
from tests.storage import unsorted_csr
from tests.targets import fetch

MODES = {"pos": {}, "floor": {"pivot_floor": 0.95}, "sym": {"assume_a": "sym"}}
# The tuples of some hundred launches, whatever the batch. An array of vectors is larger.
BOOKKEEPING_BYTES = 100_000


def make(mode, *arguments, **options):
    return MAKERS[MODES[mode].get("assume_a", "pos")](*arguments, **options)


def stored_carelessly(problem, uplo):
    """A batch with unsorted rows and duplicates."""
    part = {None: sp.csr_array, "L": sp.tril, "U": sp.triu}[uplo]
    worlds = [unsorted_csr(part(world)) for world in problem.worlds]
    values = np.array([world.data for world in worlds])
    return bs.CSR((values, worlds[0].indices, worlds[0].indptr), uplo=uplo)


@pytest.mark.parametrize("mode", MODES)
def test_a_factor_tracks_a_dense_model_through_a_random_history(target, dtype, mode, rng):
    blocks = [patterns.diagonal(2), patterns.full(4), patterns.chain(12), patterns.full(4)]
    known = patterns.side_by_side(*blocks, *[patterns.mesh(3, 3, 3, dofs=3)] * (not target.machine))
    known = patterns.shuffled(known)
    n, first = known.shape[0], make(mode, known, dtype, batch=3)
    F, model = target.factor(first.matrix, **MODES[mode]), first.dense
    for step in range(6 if target.machine else 9):
        mask, pattern = None, thinned(known, rng)
        if step % 3 == 2:
            known = pattern = touching(pattern, *rng.integers(n, size=(2, 2)))
        else:
            mask = rng.random((3, len(F.plan.blocks)) if step % 3 else 3) < 0.6
        problem = make(mode, pattern, dtype, batch=3, seed=step)
        # With `uplo`, a triangle's own entries are known to any plan that knew the whole matrix.
        uplo = None if mask is None else [None, "L", "U"][rng.integers(3)]
        b = problem.rhs([None, 1, 4][rng.integers(3)])
        out, changed = target.put(b), None if mask is None else target.put(mask)
        F.factor_solve(stored_carelessly(problem, uplo), out, out=out, changed=changed)

        new = problem.dense
        if mode == "floor":
            new = np.array([altered(A, F.plan.perm, 0.95)[0] for A in new])
            model = model if step else np.array([altered(A, F.plan.perm, 0.95)[0] for A in model])
        model = new if mask is None else np.where(rows_of(mask, F.plan)[..., None], new, model)
        for world in zip(model, fetch(out), b, strict=True):
            assert_solves(*world)
        F = pickle.loads(pickle.dumps(F)) if step % 2 else F
        assert_same_bits(target.solve(F, b), fetch(out))
    J = rng.standard_normal((2, n))
    assert_close(F.schur(J), J @ np.linalg.solve(model, J.T), amplification=10)
    assert_logdet(F.logdet(), model, dtype)
    np.testing.assert_array_equal(F.inertia, inertia_of(model))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("batch", "n", "k"), [(0, 2, 1), (2, 0, 1), (2, 2, 0), (1, 1, 1)])
def test_sizes_of_zero_and_one_keep_their_shapes(target, mode, batch, n, k):
    A, b = 4 * np.tile(np.eye(n), (batch, 1, 1)), np.ones((batch, n, k))
    F = pickle.loads(pickle.dumps(target.factor(A, **MODES[mode])))
    for shape in (batch,), (batch, len(F.plan.blocks)):
        mask = target.put(np.ones(shape, bool))
        assert_same_bits(F.factor_solve(A, b, changed=mask), b / 4)
        assert_same_bits(F.solve(b, where=mask), b / 4)
    assert_same_bits(F.schur(np.ones((k, n))), np.full((batch, k, k), n / 4))
    np.testing.assert_array_equal(F.inertia, [[n] * batch, [0] * batch])
    assert F.floored.shape == F.logdet().shape == F.rcond().shape == (batch,)


class Engine:
    """The arrays of a step that uses everything, on a part of the plan's pattern."""

    def __init__(self, target, family, mode, batch, rng):
        whole = make(mode, family, batch=batch)
        self.problem = make(mode, thinned(whole.pattern, rng), batch=batch)
        self.F = target.factor(whole.matrix, errors="status", refine=1, **MODES[mode])
        self.F.refactor(self.problem.matrix)
        self.values, self.b = target.put(self.problem.values), target.put(whole.rhs())
        self.worlds = target.put(np.arange(batch) % 2 == 0)
        self.blocks = target.put(rng.random((batch, len(self.F.plan.blocks))) < 0.5)
        sparse = bs.CSR(sp.eye_array(2, whole.n, format="csr")).to(target.device)
        self.jacobians = sparse, target.put(rng.standard_normal((batch, 3, whole.n)))
        shapes = self.b.shape, self.b.shape, (batch, 2, 2), (batch, 3, 3)
        self.outputs = [target.blank(shape, np.float64) for shape in shapes]

    def step(self):
        F, (x, y, *complements) = self.F, self.outputs
        F.refactor(self.values, where=self.worlds)
        F.factor_solve(self.values, self.b, out=x, changed=self.blocks)
        F.solve(x, out=y, where=self.blocks)
        for J, out in zip(self.jacobians, complements, strict=True):
            F.schur(J, out=out)


@pytest.mark.parametrize("mode", ["floor", "sym"])
@pytest.mark.parametrize("family", [*SMALL_FAMILIES, "supernodal"])
@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_a_second_step_has_no_set_up(target, family, mode, rng):
    engine = Engine(target, family, mode, 2000 if family in SMALL_FAMILIES else 110, rng)
    assert engine.b.nbytes > 1.5 * BOOKKEEPING_BYTES
    engine.step()
    np.logical_not(engine.blocks, out=engine.blocks)
    engine.worlds[:] = True
    with no_set_up(BOOKKEEPING_BYTES):
        engine.step()


@pytest.mark.parametrize("mode", ["floor", "sym"])
def test_a_captured_step_reads_the_masks_and_values_of_the_moment(cuda_target, mode):
    with cuda_target.xp.cuda.Stream(non_blocking=True) as stream:
        engines = [Engine(cuda_target, "tree", mode, 3, np.random.default_rng(0)) for _ in "ab"]
        for engine in engines:
            engine.step()
        stream.begin_capture()
        engines[0].step()
        graph = stream.end_capture()
        for engine in engines:
            cuda_target.overwrite(engine.values, 3 * engine.problem.values)
            cuda_target.overwrite(engine.blocks, ~fetch(engine.blocks))
        graph.launch(stream)
        engines[1].step()
        for replayed, called in zip(engines[0].outputs, engines[1].outputs, strict=True):
            assert_same_bits(fetch(replayed), fetch(called))
