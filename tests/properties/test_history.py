"""A factor through any history of steps, masks, failures, new patterns, copies and evictions.

Two factors take every call: one reports in `status` on several threads, and one raises on a single
thread. Both must follow a dense model, and give each other's bits.
"""

import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

import blocksolve as bs
from blocksolve.backends.cpu.runtime.arrays import Scratch
from tests.direct.test_changing_patterns import thinned, touching
from tests.direct.test_engine_steps import MODES
from tests.oracles import assert_same_bits, assert_solves
from tests.properties import strategies as any_
from tests.properties.test_solves import draw_options
from tests.targets import fetch, open_target
from tests.thresholds import lowered

FAILURES = bs.NonFiniteError, np.linalg.LinAlgError


class History(RuleBasedStateMachine):
    def __init__(self, target, largest, batches):
        super().__init__()
        self.target, self.largest, self.batches = target, largest, batches
        self.patches = contextlib.ExitStack()

    def teardown(self):
        self.patches.close()

    @initialize(data=st.data(), mode=any_.modes, dtype=any_.dtypes, names=any_.thresholds)
    def start(self, data, mode, dtype, names):
        self.patches.enter_context(lowered(names))
        self.mode, self.dtype, self.threads = mode, dtype, 2
        self.pattern = data.draw(any_.symmetric_patterns(self.largest))
        self.n, self.batch = self.pattern.shape[0], data.draw(st.sampled_from(self.batches))
        problem = any_.make(mode, self.pattern, dtype, self.batch, 0)
        options = {**draw_options(data.draw, self.n), **MODES[mode]}
        self.F = self.target.factor(problem.matrix, errors="status", **options)
        self.raising = self.target.factor(problem.matrix, **options)
        self.model = any_.factored(problem, mode, self.F.plan.perm)
        self.bad = np.zeros(self.model.shape[:2], bool)  # the rows whose diagonal was NaN

    @rule(data=st.data(), seed=any_.seeds, fails=st.booleans(), fused=st.booleans())
    def take_new_values(self, data, seed, fails, fused):
        self.step(data.draw, seed, self.draw_mask(data.draw), fails, fused, as_matrix=False)

    @rule(data=st.data(), rng=any_.generators, fused=st.booleans())
    def lose_entries(self, data, rng, fused):
        plan, self.pattern = self.F.plan, thinned(self.pattern, rng)
        self.step(data.draw, 1, self.draw_mask(data.draw), False, fused, as_matrix=True)
        assert self.F.plan is plan

    @rule(data=st.data(), rng=any_.generators, count=st.integers(1, 6), fails=st.booleans())
    def gain_entries(self, data, rng, count, fails):
        self.pattern = touching(self.pattern, *rng.integers(self.n, size=(2, count)))
        self.step(data.draw, 2, None, fails, fused=bool(count % 2), as_matrix=True)

    @rule(data=st.data(), columns=any_.columns, in_place=st.booleans())
    def solve(self, data, columns, in_place):
        mask, b = self.draw_mask(data.draw), self.rhs(columns)

        def call(F):
            given = self.target.put(b)
            return fetch(F.solve(given, out=given if in_place else None, where=self.put(mask)))

        self.check(self.on_both(call), b, mask, b if in_place else np.zeros_like(b))

    @rule(threads=any_.thread_counts, copies=st.booleans())
    def change_the_surroundings(self, threads, copies):
        self.threads = threads
        bs.analyze(np.eye(threads))  # with a small cache, that evicts the plan
        if copies:
            self.F, self.raising = pickle.loads(pickle.dumps((self.F, self.raising)))

    @rule()
    def spoil_the_workspaces(self):
        """As a child finds them, if it was forked in the middle of another thread's solve."""
        kind = self.F._workspace.factorization
        for part in kind._layout.parts if self.mode == "sym" else kind._parts:
            for held in vars(part).values():
                for scratch in held if isinstance(held, tuple) else [held]:
                    if isinstance(scratch, Scratch):
                        scratch.rows(0).fill(12345)

    @rule()
    def give_bad_input(self):
        for F in self.F, self.raising:
            with pytest.raises(ValueError, match="shape"):
                F.refactor(np.ones((2, self.pattern.nnz + 1), self.dtype))

    def step(self, draw, seed, mask, fails, fused, as_matrix):
        problem = any_.make(self.mode, self.pattern, self.dtype, self.batch, seed)
        spoiled, bad = problem.with_values(problem.values.copy()), np.zeros_like(self.bad)
        for place in np.random.default_rng(seed).integers(bad.size, size=2 * fails):
            world, row = divmod(place, self.n)
            np.atleast_2d(spoiled.values)[world, problem.slot(row, row)] = np.nan
            bad[world, row] = True
        rows = any_.chosen_rows(mask, self.F.plan, self.batch) if mask is not None else True
        self.bad = np.where(rows, bad, self.bad)

        A, b = spoiled.matrix if as_matrix else spoiled.values, self.rhs(draw(any_.columns))
        if fused:
            x = self.on_both(lambda F: F.factor_solve(A, b, changed=self.put(mask)))
        else:
            self.on_both(lambda F: fetch(F.refactor(A, where=self.put(mask)).floored))
            x = self.on_both(lambda F: F.solve(b))
        new = any_.factored(problem, self.mode, self.F.plan.perm)
        self.model = np.where(np.asarray(rows)[..., None], new, self.model)
        self.check(x, b, None, b)

    def on_both(self, call):
        bs.set_num_threads(self.threads)
        result = call(self.F)
        bs.set_num_threads(1)
        if self.bad.any():
            with pytest.raises(FAILURES):
                call(self.raising)
        else:
            assert_same_bits(call(self.raising), result)
        return result

    def check(self, x, b, mask, left_out):
        perm, status = self.F.plan.perm, fetch(self.F.status).reshape(-1)
        chosen = any_.chosen_rows(mask, self.F.plan, self.batch)
        x, b, left_out = (v.reshape(len(status), self.n, -1) for v in (x, b, left_out))
        assert_same_bits(x[~chosen], left_out[~chosen])
        for world, (bad, rows) in enumerate(zip(self.bad, chosen, strict=True)):
            assert status[world] == (perm[bad[perm].argmax()] + 1 if bad.any() else 0)
            if bad.any():
                assert np.isnan(x[world, rows]).all()
            else:
                assert_solves(self.model[world][np.ix_(rows, rows)], x[world, rows], b[world, rows])

    def draw_mask(self, draw):
        return draw(any_.masks(self.batch, len(self.F.plan.blocks)))

    def put(self, mask):
        return None if mask is None else self.target.put(mask)

    def rhs(self, columns):
        shape = [size for size in (self.batch, self.n, columns) if size is not None]
        return np.random.default_rng(0).standard_normal(shape).astype(self.dtype)


def test_a_factor_follows_its_model():
    with open_target("cpu") as cpu:
        run_state_machine_as_test(
            lambda: History(cpu, largest=16, batches=[None, 1, 3, 11]),
            settings=any_.examples(0.4, stateful_step_count=15),
        )


def test_a_factor_follows_its_model_on_a_gpu(cuda_target):
    run_state_machine_as_test(
        lambda: History(cuda_target, largest=6, batches=[None, 3]),
        settings=any_.examples(0.04, stateful_step_count=8),
    )
