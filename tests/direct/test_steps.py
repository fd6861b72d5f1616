"""New values for a factor: `refactor`, `factor_solve`, `out=`, and patterns that change."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_close, assert_same_bits, assert_solves
from tests.problems import B, S, X, make_problem
from tests.storage import STORED_ORDERS, split_and_shuffled
from tests.targets import fetch


def test_refactor_leaves_nothing_of_the_old_values(target, family, dtype):
    old, new = (make_problem(family, dtype, 2, seed) for seed in (1, 2))
    F, b = target.factor(old.matrix), new.rhs()
    plan = F.plan
    assert F.refactor(target.put(new.values)) is F
    assert F.plan is plan
    assert_same_bits(target.solve(F, b), target.solve(target.factor(new.matrix), b))


def test_factor_solve_keeps_the_new_factor(target, family, dtype):
    old, new = (make_problem(family, dtype, 2, seed) for seed in (1, 2))
    F = target.factor(old.matrix)
    F.factor_solve(new.matrix, new.rhs())
    b = new.rhs(2, seed=5)
    new.assert_solved(target.solve(F, b), b)


@pytest.mark.parametrize("columns", [None, 4])
@pytest.mark.parametrize("errors", ["raise", "status"])
@pytest.mark.parametrize("in_place", [False, True], ids=["out", "out is b"])
def test_out_receives_the_solution(target, family, columns, errors, in_place):
    problem = make_problem(family, batch=2)
    F, b = target.factor(problem.matrix, errors=errors), problem.rhs(columns)
    for solve in F.solve, lambda b, out: F.factor_solve(problem.values, b, out=out):
        given = target.put(b)
        out = given if in_place else target.blank(b.shape, b.dtype)
        assert solve(given, out=out) is out
        problem.assert_solved(fetch(out), b)


@pytest.mark.parametrize("shift", [-3, 0, 3])
def test_out_may_overlap_b(target, family, shift):
    problem = make_problem(family)
    b = problem.rhs()
    memory = target.put(np.pad(b, 3))
    out = memory[3 + shift :][: problem.n]
    target.factor(problem.matrix).solve(memory[3:-3], out=out)
    problem.assert_solved(fetch(out), b)


def test_out_may_not_be_the_values_nor_a_view_of_them(target):
    F, owner = target.factor(sp.eye_array(3, format="csr")), target.put([1.0, 2, 3])
    for values, out in (owner, owner), (owner, owner[:]), (owner[:], owner):
        with pytest.raises(ValueError, match="shares memory"):
            F.factor_solve(values, target.put(np.ones(3)), out=out)


def test_a_failed_step_does_not_cost_the_b_that_it_would_overwrite(target):
    F, b = target.factor(S, assume_a="pos"), target.put(B)
    with pytest.raises(bs.NotPositiveDefiniteError):
        F.factor_solve(-S, b, out=b)
    assert_same_bits(fetch(b), B)


@pytest.mark.parametrize("order", STORED_ORDERS)
@pytest.mark.parametrize("uplo", [None, "L", "U"])
def test_values_follow_the_stored_order(target, order, uplo):
    pattern = patterns.side_by_side(patterns.mesh(3, 4, dofs=2), patterns.full(4))
    old, new = (make_problem(pattern, seed=seed) for seed in (1, 2))
    first, second = (STORED_ORDERS[order](problem.scipy) for problem in (old, new))
    values = second if order == "dense" else second.data
    F, b = target.factor(first, uplo=uplo), new.rhs()
    old.assert_solved(target.solve(F, b), b)
    new.assert_solved(target.solve(F.refactor(target.put(values)), b), b)

    batched = F.plan.factor(target.put([values, 2 * values]))
    x = target.solve(batched, [b, 2 * b])
    new.assert_solved(x[0], b)
    new.assert_solved(x[1], b)


@pytest.mark.parametrize("uplo", ["L", "U"])
@pytest.mark.parametrize("rubbish", [0, 5, np.nan])
def test_the_other_triangle_is_never_read(target, family, uplo, rubbish):
    problem = make_problem(family)
    A, b = problem.scipy.tocoo(), problem.rhs()
    A.data[A.row < A.col if uplo == "L" else A.row > A.col] = rubbish
    A.eliminate_zeros()
    problem.assert_solved(target.solve(target.factor(A, uplo=uplo), b), b)
    problem.assert_solved(target.solve(target.factor(bs.CSR(A, uplo=uplo)), b), b)


def test_duplicates_add_up_in_every_family(target, family, dtype):
    problem = make_problem(family, dtype)
    F, b = target.factor(split_and_shuffled(problem.scipy)), problem.rhs()
    problem.assert_solved(target.solve(F, b), b)


def test_values_follow_the_matrix_that_was_last_passed(target):
    problem = make_problem(patterns.mesh(3, 4, dofs=2))
    F, b = target.factor(problem.scipy), problem.rhs()
    for order in "coo", "bsr", "unsorted csc", "unsorted csr", "csr":
        A = STORED_ORDERS[order](problem.scipy)
        F.refactor(A)
        problem.assert_solved(target.solve(F.refactor(2 * A.data), 2 * b), b)


def test_values_keep_their_order_when_scipy_sorts_the_matrix(target):
    problem = make_problem("tree")
    A, b = STORED_ORDERS["unsorted csr"](problem.scipy), problem.rhs()
    F, values = target.factor(A), A.data.copy()
    A.sum_duplicates()
    problem.assert_solved(target.solve(F.refactor(values), b), b)


@pytest.mark.parametrize("format", ["lil", "dok", "dia"])
def test_other_formats_take_matrices_only(target, format):
    A = sp.csr_array(S).asformat(format)
    F = target.factor(A)
    assert_close(target.solve(F.refactor((2 * A).asformat(format)), B), X / 2)
    with pytest.raises(TypeError, match="pass the matrix"):
        F.refactor(S.ravel())


@pytest.mark.parametrize("layout", ["fortran", "strided", "broadcast"])
def test_values_may_have_any_strides(target, dtype, layout):
    problem = make_problem("tree", dtype, 3)
    values = {
        "fortran": np.asfortranarray(problem.values),
        "strided": problem.values.repeat(2, axis=1)[:, ::2],
        "broadcast": np.broadcast_to(problem.values[1], problem.values.shape),
    }[layout]
    problem, b = problem.with_values(values), problem.rhs()
    F = target.factor(problem.matrix)
    problem.assert_solved(target.solve(F, b), b)
    problem.assert_solved(F.factor_solve(values, b), b)


@pytest.mark.parametrize("kind", [np.int8, np.uint16, np.int64, bool])
def test_integer_and_bool_matrices_become_float64(target, kind):
    F = target.factor(sp.csr_array(np.eye(2, dtype=kind)))
    assert F.dtype == np.float64
    assert_close(target.solve(F, B), B)
    assert_close(target.solve(F.refactor([4, 4]), B), B / 4)


def test_integer_duplicates_do_not_wrap_around(target):
    A = sp.coo_array((np.array([100, 100, 56], np.int8), ([0, 0, 0], [0, 0, 0])))
    assert_close(target.solve(target.factor(A), [512.0]), [2])


@pytest.mark.parametrize("errors", ["raise", "status"])
@pytest.mark.parametrize("batch", [None, 3])
def test_contacts_come_and_go(target, rng, errors, batch):
    base = patterns.side_by_side(*[patterns.chain(6)] * 5, patterns.diagonal(4))
    F = target.factor(make_problem(base, batch=batch).matrix, errors=errors)
    for contacts in 0.2, 0, 3, 0.5:
        pattern = patterns.pattern_of(base + patterns.scattered(34, contacts, rng))
        problem = make_problem(pattern, batch=batch)
        b = problem.rhs(2)
        problem.assert_solved(fetch(F.factor_solve(problem.matrix, target.put(b))), b)
        problem.assert_solved(target.solve(F.refactor(2 * problem.values), 2 * b), b)


def test_new_entries_replace_the_plan_but_keep_its_options(target):
    small, large = (make_problem(patterns.band(12, width)) for width in (1, 3))
    F = target.factor(sp.tril(small.scipy), uplo="L", ordering=np.arange(12)[::-1], method="sparse")
    old_plan, b = F.plan, large.rhs()
    large.assert_solved(target.solve(F.refactor(sp.tril(large.scipy)), b), b)
    assert (old_plan.nnz, F.plan.nnz) == (23, 42)
    assert F.plan.perm.tolist() == list(range(11, -1, -1))
    assert F.plan.blocks[0].kind == "sparse"


def test_a_matrix_with_its_own_uplo_does_not_change_the_factors(target):
    F = target.factor(sp.tril(S), uplo="L")
    assert_close(F.factor_solve(bs.CSR(sp.triu(S), uplo="U"), B), X)
    assert_close(F.factor_solve(sp.tril(S), B), X)

    F = target.factor(sp.csr_array(S)).refactor(bs.CSR(sp.tril(S), uplo="L"))
    with pytest.raises(bs.NotSymmetricError):
        F.refactor(sp.triu(S))


def test_factors_of_one_plan_are_independent(target, family):
    problems = [
        make_problem(family, dtype, batch, seed)
        for seed, (dtype, batch) in enumerate([("f8", None), ("f4", None), ("f8", 2), ("f8", None)])
    ]
    plan = bs.analyze(problems[0].pattern)
    factors = [plan.factor(problem.values, device=target.device) for problem in problems]
    for problem, F in zip(problems, factors, strict=True):
        assert F.plan is plan
        problem.assert_solved(target.solve(F, problem.rhs()), problem.rhs())


def test_solve_does_both_steps(target, dtype):
    problem = make_problem("tree", dtype)
    A, b = sp.triu(problem.scipy), problem.rhs(2)
    x = bs.solve(A, target.put(b), uplo="U", ordering="rcm", method="sparse", device=target.device)
    assert_solves(problem.scipy, fetch(x), b)


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR, np.asarray])
def test_a_batch_may_come_in_any_class(target, dtype, kind):
    problem = make_problem(patterns.mesh(2, 3, dofs=3), dtype, 3)
    A, b = kind(problem.dense.astype(dtype)), problem.rhs()
    F = target.factor(A)
    problem.assert_solved(target.solve(F, b), b)
    problem.assert_solved(target.solve(F.refactor(2 * A), 2 * b), b)
