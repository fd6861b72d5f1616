"""Preconditioners over time: snapshots, new values, quantized matrices and pickles."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.iterative import formulas
from tests.iterative.formulas import FORMULAS
from tests.iterative.systems import dense_of, in_blocks, make_system, precondition
from tests.oracles import assert_close, assert_same_bits
from tests.promises.watching import no_set_up
from tests.storage import STORED_ORDERS
from tests.targets import fetch


def old_and_new(**options):
    return [make_system(symmetric=False, seed=seed, **options) for seed in (1, 2)]


def assert_same_operator(target, actual, expected, batch=None):
    r = make_system(batch=batch).rhs()
    assert_same_bits(target.solve(actual, r), target.solve(expected, r))


@pytest.mark.parametrize("quantized", [False, True], ids=["exact", "int8"])
def test_a_preconditioner_is_a_snapshot(target, inverting_kind, quantized):
    old, new = old_and_new()
    A = old.matrix.to(target.device)
    source = bs.quantize(A) if quantized else A
    P = precondition(target, inverting_kind, source)
    assert_same_bits(fetch(A.data), old_and_new()[0].values)
    before = target.solve(P, old.rhs())
    target.overwrite(A.data, new.values)
    if quantized:
        source.update(A)
    assert_same_bits(target.solve(P, old.rhs()), before)


@pytest.mark.parametrize("form", STORED_ORDERS)
def test_values_follow_the_stored_order(target, inverting_kind, form):
    old, new = (STORED_ORDERS[form](system.scipy) for system in old_and_new())
    P = precondition(target, inverting_kind, old)
    assert P.refactor(target.put(new if form == "dense" else new.data)) is P
    assert_same_operator(target, P, precondition(target, inverting_kind, new))


def test_a_batch_takes_a_matrix_or_values(target, kind):
    old, new = old_and_new(batch=2)
    P, Q = (precondition(target, kind, system.matrix) for system in (old, new))
    assert_same_operator(target, precondition(target, kind, new.matrix).refactor(old.values), P, 2)
    assert_same_operator(target, P.refactor(new.matrix), Q, 2)


@pytest.mark.parametrize(
    "pattern",
    [patterns.chain(24), patterns.full(24), patterns.shuffled(patterns.mesh(2, 4, dofs=3))],
    ids=["fewer entries", "more entries", "as many entries"],
)
def test_the_pattern_may_change_and_values_then_follow_it(target, kind, pattern):
    old, new = old_and_new(pattern=pattern)
    P = precondition(target, kind, make_system().matrix)
    for source, system in (old.scipy, old), (new.values, new):
        z = target.solve(P.refactor(source), system.rhs())
        assert_close(z, FORMULAS[kind](system.dense, 1) @ system.rhs())


def test_jacobi_keeps_its_blocks(target):
    old, new = old_and_new()
    P = bs.jacobi(old.matrix, [0, 5, 24], device=target.device).refactor(in_blocks(new, 3))
    assert_close(dense_of(target, P), formulas.jacobi(new.dense, [0, 5, 24]))


def test_later_matrices_are_read_with_the_same_uplo(target, inverting_kind):
    old, new = (make_system(seed=seed) for seed in (1, 2))
    P = precondition(target, inverting_kind, sp.tril(old.scipy), uplo="L")
    P.refactor(sp.tril(new.scipy, format="csr"))
    assert_close(dense_of(target, P), FORMULAS[inverting_kind](new.dense, 1))


@pytest.mark.parametrize("keep_exact", [True, False])
def test_jacobi_inverts_the_exact_blocks_of_a_quantized_matrix(target, keep_exact):
    system = make_system(symmetric=False)
    Q = bs.quantize(system.matrix, keep_exact=keep_exact, device=target.device)
    for given, blocksize in (None, 3), (1, 1):
        P = bs.jacobi(Q, given)
        assert_close(dense_of(target, P), formulas.jacobi(system.dense, blocksize))


def test_larger_blocks_and_ilu0_read_the_exact_values_and_need_them(target):
    system = make_system(symmetric=False, pattern=patterns.mesh(3, 3, dofs=3))
    Q, lean = (
        bs.quantize(system.matrix, keep_exact=k, device=target.device) for k in (True, False)
    )
    assert_close(dense_of(target, bs.jacobi(Q, 6)), formulas.jacobi(system.dense, 6))
    assert_close(dense_of(target, bs.ilu0(Q)), formulas.ilu0(system.dense, 1))
    for refused in lambda: bs.jacobi(lean, 6), lambda: bs.jacobi(Q, 6).refactor(lean):
        with pytest.raises(ValueError, match="keep_exact"):
            refused()
    with pytest.raises(ValueError, match="exact values"):
        bs.ilu0(lean)


@pytest.mark.parametrize("symmetric", [True, False])
def test_sgs_sweeps_over_the_quantized_blocks(target, dtype, symmetric):
    system, units = make_system(symmetric, dtype, batch=2), np.tile([1, 4, 0.5], 8).astype(dtype)
    rows, columns = system.pattern.nonzero()
    system = system.with_values(system.values * units[rows] * units[columns] * 1000)
    Q = bs.quantize(system.matrix, keep_exact=False, device=target.device)
    assert_close(dense_of(target, bs.sgs(Q).T, 2), dense_of(target, bs.sgs(Q), 2).mT)
    found = dense_of(target, bs.sgs(Q), 2), dense_of(target, Q, 2), system.dense
    for P, quantized, exact in zip(*found, strict=True):
        L, _, U = formulas.split(quantized, 3)
        assert_close(P, formulas.sgs(L + formulas.split(exact, 3)[1] + U, 3))


def test_an_updated_quantized_matrix_is_taken_again(target, kind):
    old, new = old_and_new(batch=2)
    Q, fresh = (bs.quantize(system.matrix, device=target.device) for system in (old, new))
    P = precondition(target, kind, Q).refactor(Q.update(new.values))
    assert_same_operator(target, P, precondition(target, kind, fresh), 2)


@pytest.mark.parametrize(("kind", "keep"), [("jacobi", True), ("jacobi", False), ("sgs", True)])
def test_stored_and_quantized_matrices_may_take_turns(target, kind, keep):
    exact, other = (in_blocks(system, 3) for system in old_and_new())
    Q = bs.quantize(other, keep_exact=keep, device=target.device)
    P = precondition(target, kind, exact)
    for A in Q, exact:
        assert_same_operator(target, P.refactor(A), precondition(target, kind, A))


@pytest.mark.parametrize("quantized", [False, True], ids=["exact", "int8"])
def test_a_pickle_solves_and_refactors_by_itself(target, kind, quantized):
    old, new = (in_blocks(system, 3) for system in old_and_new(batch=2))
    if quantized:
        old, new = (bs.quantize(A, device=target.device) for A in (old, new))
    P = precondition(target, kind, old)
    copy = pickle.loads(pickle.dumps(P))
    assert_same_operator(target, copy, P, 2)
    copy.refactor(new if quantized else new.data)
    assert_same_operator(target, copy, precondition(target, kind, new), 2)
    assert_same_operator(target, P, precondition(target, kind, old), 2)


@pytest.mark.parametrize("errors", ["raise", "status"])
@pytest.mark.parametrize("quantized", [False, True], ids=["exact", "int8"])
def test_a_second_step_has_no_set_up(kind, quantized, errors):
    def step():
        P.refactor(Q.update(A.data) if quantized else A.data)
        Q.matvec(P.solve(P.solve(r, out=z), out=z), out=z)

    system = make_system(symmetric=False, batch=500)
    A, r, z = system.matrix, system.rhs(), system.rhs()
    Q = bs.quantize(A)
    P = getattr(bs, kind)(Q if quantized else A, errors=errors)
    step()
    with no_set_up():
        step()


def test_one_made_from_a_quantized_matrix_takes_no_uplo_and_no_bare_values():
    system = make_system()
    Q = bs.quantize(system.matrix, keep_exact=False)
    with pytest.raises(ValueError, match="uplo is for a stored matrix; pass it to quantize"):
        bs.jacobi(Q, uplo="L")
    with pytest.raises(TypeError, match="made from a quantized matrix; update that"):
        bs.jacobi(Q).refactor(system.values)
