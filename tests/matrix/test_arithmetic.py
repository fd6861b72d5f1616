"""Differences, quotients, and the operators that work in place."""

import operator

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.oracles import assert_close, assert_same_bits
from tests.problems import S, random_entries
from tests.targets import fetch


def dense_of(A, world=None):
    return A.to_scipy(world).toarray()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("edit", [operator.imul, operator.itruediv])
def test_scaling_in_place_writes_the_callers_array(target, dtype, rng, edit, stride):
    expected = rng.normal(size=(3, 4 * stride)).astype(dtype)
    whole = target.put(expected)
    A = bs.CSR((whole[:, ::stride], [0, 1, 0, 1], [0, 2, 4]))
    assert edit(A, 3) is A
    edit(expected[:, ::stride], 3)
    assert_same_bits(fetch(whole), expected)


def test_a_quotient_and_a_negative_are_new_matrices(target, dtype):
    A = bs.BSR(target.put(S.astype(dtype)))
    assert_same_bits(dense_of(A / 3), S.astype(dtype) / 3)
    assert_same_bits(dense_of(-A), -S.astype(dtype))
    assert_same_bits(dense_of(A), S.astype(dtype))


def test_a_difference_takes_any_matrix_on_either_side(target, rng):
    a, b = random_entries((6, 6), rng), rng.integers(3, size=(6, 6), dtype=np.uint8)
    A = bs.BSR(sp.csr_array(a), blocksize=2).to(target.device)
    for other in b, sp.coo_array(b), bs.CSR(b):
        assert_close(dense_of(A - other), a - b)
        assert_close(dense_of(other - A), b - a)
    assert_close(dense_of(A - 0), a)
    assert_close(dense_of(0 - A), -a)


def test_a_sum_never_writes_shared_values():
    shared = sp.csr_array(S)
    A = bs.CSR(shared)
    A += sp.eye_array(2)
    assert_same_bits(dense_of(A), S + np.eye(2))
    assert_same_bits(shared.toarray(), S)


def test_a_bad_edit_changes_nothing():
    A = bs.CSR(S)
    with pytest.raises(ZeroDivisionError):
        A /= 0
    with pytest.raises(TypeError, match="real number"):
        A *= S
    A.data.setflags(write=False)
    with pytest.raises(ValueError, match="read-only"):
        A *= 2
    assert_same_bits(dense_of(2 * A), 2 * S)
