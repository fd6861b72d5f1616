"""A quantized matrix in use: products, new values, pickles, threads and bad arguments."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.iterative.systems import (
    assert_converged,
    assert_rough_product,
    dense_of,
    in_blocks,
    make_system,
    solve,
)
from tests.oracles import assert_product, assert_same_bits
from tests.problems import S
from tests.storage import STORED_ORDERS
from tests.targets import fetch

KEPT_OR_NOT = pytest.mark.parametrize("keep_exact", [True, False])


def assert_same_matrix(target, actual, expected):
    x = make_system(batch=expected.batch).rhs()
    assert_same_bits(target.multiply(actual, x), target.multiply(expected, x))
    assert np.array_equal(actual.error, expected.error)
    assert actual.nbytes == expected.nbytes


@KEPT_OR_NOT
@pytest.mark.parametrize(("batch", "columns"), [(None, None), (None, 2), (2, None), (2, 3)])
def test_a_product_goes_to_out_which_may_be_x(target, dtype, batch, columns, keep_exact):
    system, check = (
        make_system(False, dtype, batch),
        assert_rough_product if keep_exact else assert_product,
    )
    Q = bs.quantize(system.matrix, keep_exact=keep_exact, device=target.device)
    entries, x = dense_of(target, Q, batch), target.put(system.rhs(columns))
    for out in target.blank(x.shape, dtype), x:
        assert Q.matvec(x, out=out) is out
        check(fetch(out), entries, system.rhs(columns))


def test_x_may_be_of_any_size(target, dtype):
    system, reach = make_system(False, dtype), 3 * np.finfo(dtype).maxexp // 4
    Q = bs.quantize(system.matrix, device=target.device)
    x = np.ldexp(system.rhs(1), np.arange(-reach, reach + 1, 8))
    assert_rough_product(target.multiply(Q, x), dense_of(target, Q), x)


@KEPT_OR_NOT
@pytest.mark.parametrize("form", STORED_ORDERS)
def test_an_update_takes_values_in_the_stored_order(target, form, keep_exact):
    old, new = (STORED_ORDERS[form](make_system(False, seed=seed).scipy) for seed in (1, 2))
    options = {"blocksize": 3, "keep_exact": keep_exact, "device": target.device}
    Q = bs.quantize(old, **options)
    assert Q.update(target.put(new if form == "dense" else new.data)) is Q
    assert_same_matrix(target, Q, bs.quantize(new, **options))


def test_an_update_finds_symmetry_and_units_anew(target):
    symmetric, other = make_system(batch=2), make_system(False, batch=2)
    other.values[:] *= 1e-20 * 1e3 ** (other.pattern.indices % 3)
    Q = bs.quantize(symmetric.matrix, device=target.device)
    for system in other, symmetric:
        fresh = bs.quantize(system.matrix, device=target.device)
        assert_same_matrix(target, Q.update(system.matrix), fresh)


def test_the_pattern_may_change_under_a_solver(target):
    Q = bs.quantize(make_system().matrix, device=target.device)
    solver = bs.KrylovSolver(Q)
    solver.solve(np.ones(24))
    for pattern in patterns.full(24), patterns.chain(24):
        old, new = (make_system(pattern=pattern, seed=seed) for seed in (1, 2))
        Q.update(old.scipy).update(new.values)
        assert_same_matrix(target, Q, bs.quantize(new.matrix, blocksize=3, device=target.device))
        assert_converged(solver.solve(np.ones(24)), new.dense, np.ones(24))


def test_the_product_changes_only_at_an_update(target):
    system = make_system()
    A = in_blocks(system, 3).to(target.device)
    values, Q = fetch(A.data), bs.quantize(A)
    assert_same_bits(fetch(A.data), values)
    before = target.multiply(Q, system.rhs())
    target.overwrite(A.data, 2 * values)
    assert_same_bits(target.multiply(Q, system.rhs()), before)
    assert_same_bits(target.multiply(Q.update(A), system.rhs()), 2 * before)


@KEPT_OR_NOT
def test_the_exact_values_are_held_only_if_asked_for(keep_exact):
    A = make_system().scipy.tobsr((3, 3))
    values = A.data.copy()
    watched, Q = weakref.ref(values), bs.quantize(A, keep_exact=keep_exact).update(values)
    del values
    gc.collect()
    assert (watched() is not None) == keep_exact
    assert Q.error > 0


def test_a_pickle_without_the_exact_values_is_small():
    A = make_system(pattern=patterns.mesh(12, 12, dofs=5)).scipy.tobsr((5, 5))
    assert len(pickle.dumps(bs.quantize(A, keep_exact=False))) < A.data.nbytes / 2


@KEPT_OR_NOT
@pytest.mark.parametrize("batch", [None, 2])
def test_a_pickle_multiplies_solves_and_updates_by_itself(target, batch, keep_exact):
    old, new = (make_system(batch=batch, seed=seed) for seed in (1, 2))
    Q = bs.quantize(old.matrix, keep_exact=keep_exact, device=target.device)
    copy = pickle.loads(pickle.dumps(Q))
    assert_same_matrix(target, copy, Q)
    first, second = (solve(target, "cg", A, old.rhs(), M=bs.jacobi(A)) for A in (Q, copy))
    assert_same_bits(first.x, second.x)
    copy.update(new.values)
    assert not np.array_equal(copy.error, Q.error)
    assert_same_matrix(target, copy, Q.update(new.values))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("batch", [None, 3])
def test_the_thread_count_changes_no_bit(set_threads, batch, symmetric):
    system, found = make_system(symmetric, batch=batch, pattern=patterns.mesh(47, 49, dofs=3)), []
    for count in 1, 2, 5:
        set_threads(count)
        Q = bs.quantize(system.matrix)
        found.append(np.append(Q @ system.rhs(2), Q.error))
    for other in found[1:]:
        assert_same_bits(other, found[0])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("place", [(4, 2), (2, 4), (4, 4)])
def test_a_number_that_is_not_finite_is_named_and_after_an_update_shows(target, place, poison):
    system = make_system(batch=2)
    Q = bs.quantize(system.matrix, device=target.device)
    system.values[1, system.slot(*place)] = poison
    with pytest.raises(bs.NonFiniteError, match=r"{}, {}.*world 1".format(*place)):
        bs.quantize(system.matrix, device=target.device)
    y = target.multiply(Q.update(system.values), system.rhs())
    assert np.isfinite(y).all(axis=1).tolist() == np.isfinite(Q.error).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3)])
def test_an_empty_matrix_has_an_empty_product(target, shape):
    Q = bs.quantize(np.ones(shape), device=target.device).update(np.ones(shape))
    assert target.multiply(Q, np.ones(shape[:-1])).shape == shape[:-1]
    assert np.array_equal(Q.error, np.zeros(shape[:-2]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"A": np.ones((2, 3))}, ValueError, "square"),
        ({"A": S + 0j}, TypeError, "complex"),
        ({"storage": "int4"}, ValueError, "int16"),
        ({"blocksize": 0}, ValueError, "blocksize"),
        ({"blocksize": 3}, ValueError, "divide"),
        ({"blocksize": 2.0}, TypeError, "blocksize"),
        ({"A": np.eye(17), "blocksize": 17}, ValueError, "at most 16"),
        ({"uplo": "lower"}, ValueError, "uplo"),
        ({"device": "abacus"}, ValueError, "device"),
    ],
)
def test_a_bad_argument_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        bs.quantize(**{"A": S, **change})


@pytest.mark.parametrize(
    ("new", "error", "message"),
    [
        (np.ones(3), ValueError, "shape"),
        (np.ones(4, np.float32), TypeError, "float32"),
        (sp.eye_array(3), ValueError, "shape"),
        (bs.CSR(np.array([S, S])), ValueError, "batch"),
    ],
)
def test_a_refused_update_changes_nothing(new, error, message):
    Q = bs.quantize(sp.csr_array(S))
    with pytest.raises(error, match=message):
        Q.update(new)
    assert np.array_equal(Q @ np.eye(2), S)


def test_a_new_pattern_that_cannot_be_taken_leaves_the_old_matrix_whole(target, monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    Q = bs.quantize(bs.CSR(([4.0, 3.0], [0, 1], [0, 1, 2])), device=target.device)
    nbytes = Q.nbytes
    monkeypatch.setattr("blocksolve.matrix.quantized.Exact", refuse)
    with pytest.raises(MemoryError):
        Q.update(bs.CSR(np.ones((2, 2))))
    assert (Q.nbytes, Q.error) == (nbytes, 0)
    assert target.multiply(Q, np.ones(2)).tolist() == [4, 3]


def test_scipys_matrix_is_left_with_no_note_that_it_is_sorted():
    A = sp.csr_array(([4.0, 1.0, 1.0, 3.0], [0, 1, 0, 1], [0, 2, 4]))
    bs.quantize(A).update(A)
    A.indices[:2] = 1, 0
    assert not A.has_canonical_format
