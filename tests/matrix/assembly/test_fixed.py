"""What an assembler fixed stays fixed in every matrix that is made from its result."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.oracles import assert_close, assert_same_bits
from tests.targets import fetch

CHAIN = [[0, 1], [1, 2], [2, 3]]


def chain(fixed, size=1, dtype=np.float64, out=None):
    springs = np.tile(np.kron([[1, -1], [-1, 1]], np.eye(size)), (3, 1, 1)).astype(dtype)
    return bs.Assembler(4, CHAIN, blocksize=size, fixed=fixed).assemble(springs, out=out)


def test_it_is_a_read_only_bool_for_each_row():
    A = chain([1], size=2)
    assert_same_bits(A.fixed, np.array([0, 0, 1, 1, 0, 0, 0, 0], bool))
    assert not A.fixed.flags.writeable
    assert_same_bits(chain(A.fixed, size=2).data, A.data)
    assert_same_bits(chain(None).fixed, np.zeros(4, bool))
    assert bs.CSR(A.to_scipy()).fixed is None


def test_derived_matrices_keep_it(target):
    A, eye = chain([0]).to(target.device), sp.eye_array(4)
    made = [2 * A, A / 2, -A, A.T, A + eye, eye - A, bs.CSR(eye) + A, bs.BSR(A, blocksize=2)]
    made += A.with_values(np.ones((2, A.nnz))), A.to("cpu"), pickle.loads(pickle.dumps(A))
    made += bs.CSR(A, uplo="L", dtype="float32"), bs.hessian(A, eye, np.ones(4))
    A.data = target.put(np.ones(A.nnz))
    A *= 2
    for matrix in A, *made:
        assert matrix.fixed.tolist() == [True, False, False, False]


def test_a_sum_is_plain_arithmetic_with_the_union_and_out_takes_the_new_rows():
    A, B = chain([0]), chain([3])
    assert_same_bits((A + B).data, A.data + B.data)
    assert (A + B).fixed.tolist() == [True, False, False, True]
    A += B
    assert A.fixed.tolist() == [True, False, False, True]
    assert chain([1], out=A).fixed.tolist() == [False, True, False, False]


def test_a_contact_does_not_move_a_fixed_node():
    H = bs.hessian(chain([0]), sp.csr_array([[1.0, 0, 0, -1]]), [100.0])
    x = bs.solve(H, [0, 0, 0, 1.0])
    assert x[0] == 0
    assert_close(x[3], 1 / (100 + 1 / 3))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("form", ["shared", "batched", "dense", "padded"])
def test_a_hessian_leaves_fixed_columns_out_of_every_form_of_j(target, dtype, rng, form, size):
    n = 4 * size
    J, d = rng.normal(size=(2, 3, n)).astype(dtype), rng.random((2, 3)).astype(dtype)
    if form == "shared":
        J[1] = J[0]
    columns = np.tile(np.arange(n), (3, 1))
    given = {
        "shared": lambda: bs.CSR(target.put(J[0])),
        "batched": lambda: bs.CSR(target.put(J)),
        "dense": lambda: target.put(J),
        "padded": lambda: (target.put(J[..., ::-1]), target.put(columns[:, ::-1])),
    }[form]()
    H = None
    for fixed in np.arange(n) % 4 == 1, np.arange(n) == 0, np.zeros(n, bool):
        M = chain(fixed, size, dtype).to(target.device)
        H = bs.hessian(M, given, target.put(d), out=H)
        found = (
            fetch(H) if form in ("dense", "padded") else [H.to_scipy(w).toarray() for w in (0, 1)]
        )
        free, mass = J * ~fixed, M.to_scipy().toarray()
        assert_close(np.array(found), mass + free.mT @ (d[..., None] * free))
        assert_same_bits(found[1][fixed], mass[fixed])


@pytest.mark.parametrize(("mask", "size"), [([0, 0, 0, 1], 1), ([0] * 6 + [1, 1], 2)])
@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.float32])
def test_zeros_and_ones_that_may_be_a_mask_are_refused_and_the_advice_works(mask, size, kind):
    with pytest.raises(ValueError, match=r"may be a mask.*np.asarray\(fixed, bool\)"):
        chain(np.array(mask, kind), size)
    assert_same_bits(chain(np.asarray(mask, bool), size).data, chain([3], size).data)


def test_nodes_0_and_1_and_other_repeats_are_no_mask():
    assert chain([1, 0]).fixed.tolist() == [True, True, False, False]
    assert chain([0, 0, 2, 2]).fixed.tolist() == [True, False, True, False]
    assert bs.Assembler(2, [[0, 1]], fixed=[0, 1]).assemble(np.ones((1, 2, 2))).fixed.all()


def test_a_list_of_bodies_takes_linear_memory():
    def peak(bodies):
        elements = [np.array(CHAIN) + 4 * body for body in range(bodies)]
        tracemalloc.start()
        try:
            bs.Assembler(4 * bodies, elements)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(400) < 6 * peak(100)
