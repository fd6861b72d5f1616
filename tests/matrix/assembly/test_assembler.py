"""`Assembler`, against a dense loop over the elements."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blocksolve as bs
from tests.oracles import assert_close, assert_same_bits
from tests.storage import Foreign
from tests.targets import fetch

NODES = 12


def mesh(rng):
    """Triangles, springs and hinges. Many repeat a node, and the last node is in none."""
    groups = [rng.integers(NODES - 1, size=(count, each)) for count, each in [(15, 3), (9, 2)]]
    return [*groups, np.array([[1, 1, 2, 2], [3, 3, 3, 3], [4, 0, 0, 4]])]


def element_matrices(rng, elements, size, *batch, dtype=np.float64):
    m = elements.shape[1] * size
    return rng.standard_normal((*batch, len(elements), m, m)).astype(dtype)


def rows_of(element, size):
    return (element[:, None] * size + np.arange(size)).ravel()


def dense_sum(groups, matrices, size):
    A = np.zeros((NODES * size,) * 2)
    for elements, stack in zip(groups, matrices, strict=True):
        for element, K in zip(elements, stack, strict=True):
            np.add.at(A, np.ix_(*[rows_of(element, size)] * 2), K)
    return A


@pytest.mark.parametrize(("size", "dtype"), [(1, "float64"), (3, "float32"), (7, "float64")])
def test_the_matrix_is_the_sum_of_the_elements(target, rng, size, dtype):
    groups, fixed = mesh(rng), rng.random((NODES, size)) < 0.2
    asm = bs.Assembler(NODES, groups, blocksize=size, fixed=fixed)
    K = [element_matrices(rng, elements, size, 2, dtype=dtype) for elements in groups]
    K[1], diagonal = K[1][0], rng.random(NODES * size)  # both worlds share these
    A = asm.assemble([target.put(k) for k in K], diagonal=diagonal)

    assert type(A) is (bs.BSR if size > 1 else bs.CSR)
    assert (A.batch, A.dtype, A.device) == (2, dtype, target.device)
    assert A.to_scipy(0).has_canonical_format
    free = ~fixed.ravel()
    for world in range(2):
        whole = dense_sum(groups, [K[0][world], K[1], K[2][world]], size) + np.diag(diagonal)
        assert_close(A.to_scipy(world).toarray(), whole * np.outer(free, free) + np.diag(~free))


def test_the_vector_is_the_sum_of_the_elements(target, rng):
    groups = mesh(rng)
    asm = bs.Assembler(NODES, groups, blocksize=3, fixed=[2, 5, 2])
    vectors = [rng.standard_normal((2, len(group), group.shape[1] * 3)) for group in groups]
    expected = np.zeros((2, NODES, 3))
    for group, stack in zip(groups, vectors, strict=True):
        np.add.at(expected, (slice(None), group), stack.reshape(2, *group.shape, 3))
    expected[:, [2, 5]] = 0
    out = target.blank((2, NODES * 3), np.float64)
    assert asm.assemble_vector([target.put(v) for v in vectors], out=out) is out
    assert_close(fetch(out), expected.reshape(2, -1))
    assert_same_bits(fetch(asm.assemble_vector([target.put(v[1]) for v in vectors])), fetch(out)[1])


def test_symmetric_elements_give_exact_symmetry_even_if_they_repeat_a_node(target, rng):
    groups = [rng.integers(3, size=(40, 4)), *mesh(rng)]
    K = [element_matrices(rng, elements, 3, dtype=np.float32) for elements in groups]
    A = bs.Assembler(NODES, groups, blocksize=3).assemble([target.put(k + k.mT) for k in K])
    assert_same_bits(A.to_scipy().toarray().T, A.to_scipy().toarray())


def test_what_is_in_a_fixed_row_never_reaches_the_result(target):
    asm = bs.Assembler(2, [[0, 1]], fixed=[True, False])
    A = asm.assemble(target.put([[[np.nan, np.inf], [np.nan, 2]]]), diagonal=[np.nan, 1])
    assert A.to_scipy().toarray().tolist() == [[1, 0], [0, 3]]
    assert fetch(asm.assemble_vector(target.put([[np.nan, 5]]))).tolist() == [0, 5]


def test_a_batched_diagonal_makes_a_batch(target):
    A = bs.Assembler(2, [[0, 1]]).assemble(
        [[[1, 2], [3, 4]]], diagonal=target.put([[1, 1], [0, 9]])
    )
    assert (A.device, A.dtype) == (target.device, np.float64)
    assert fetch(A.data).tolist() == [[2, 2, 3, 5], [1, 2, 3, 13]]


def test_empty_input(target):
    lonely = bs.Assembler(2, [])
    assert fetch(lonely.assemble([], diagonal=target.put([3.0, 4.0])).data).tolist() == [3, 4]
    assert lonely.assemble_vector([]).tolist() == [0, 0]
    nothing = bs.Assembler(0, np.empty((0, 2), int), blocksize=3)
    assert nothing.assemble(target.blank((0, 6, 6), np.float32)).shape == (0, 0)
    mixed = bs.Assembler(2, [[], [[0, 1]]])
    assert mixed.assemble([[], target.blank((1, 2, 2), np.float32)]).dtype == np.float32
    assert mixed.assemble([[], target.blank((0, 1, 2, 2), np.float32)]).data.shape == (0, 4)


def test_no_bit_depends_on_threads_layout_batch_or_pickling(rng, set_threads):
    elements = mesh(rng)[0]
    asm, K = bs.Assembler(NODES, elements, blocksize=3), element_matrices(rng, elements, 3, 5)
    set_threads(1)
    expected = asm.assemble(K).data
    set_threads(3)
    copy = pickle.loads(pickle.dumps(asm))
    elements[:] = 0
    for given in K, np.asfortranarray(K), K.astype(">f8"), Foreign(K):
        assert_same_bits(asm.assemble(given).data, expected)
    assert_same_bits(copy.assemble(K[3], out=asm.assemble(K[0])).data, expected[3])


def test_threads_share_an_assembler(rng):
    elements = rng.integers(NODES, size=(2000, 3))
    asm, K = bs.Assembler(NODES, elements, blocksize=3), element_matrices(rng, elements, 3, 8)
    with ThreadPoolExecutor(8) as pool:  # a strided input goes through the assembler's one buffer
        results = list(pool.map(lambda k: asm.assemble(k).data, np.asfortranarray(K)))
    assert_same_bits(np.stack(results), asm.assemble(K).data)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"elements": [[0, 1], [1, 3]]}, ValueError, r"elements\[1, 1\] is 3.*below n_nodes, 3"),
        ({"elements": [[[0, 1]], [[-1]]]}, ValueError, r"elements\[1\]\[0, 0\] is -1"),
        ({"elements": [[0, 2**32]]}, ValueError, "is 4294967296"),
        ({"elements": [[0.0, 1.0]]}, TypeError, "integers"),
        ({"elements": [0, 1]}, ValueError, r"\(n_elements, nodes_each\)"),
        ({"elements": [[0, 1], [0, 1, 2]]}, ValueError, "rectangular"),
        ({"fixed": [3]}, ValueError, r"fixed\[0\] is 3"),
        ({"fixed": [[1], [0], [1]]}, ValueError, r"bool array of shape \(3, 1\)"),
        ({"fixed": [True, False]}, ValueError, r"bool array of shape \(3, 1\)"),
        ({"blocksize": 0}, ValueError, "blocksize"),
        ({"n_nodes": 3.0}, TypeError, "n_nodes"),
        ({"n_nodes": 2**40}, ValueError, "limit"),
        ({"n_nodes": 2**40, "elements": []}, ValueError, "limit"),
    ],
)
def test_a_bad_mesh_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.Assembler(**{"n_nodes": 3, "elements": [[0, 1]]} | arguments)


def test_bad_values_are_refused_and_leave_out_as_it_was():
    asm, K = bs.Assembler(2, [[0, 1]]), np.ones((1, 2, 2))
    A = asm.assemble(K)
    for arguments, error, message in [
        (
            {"element_matrices": K[0]},
            ValueError,
            r"\(1, 2, 2\) or \(batch, 1, 2, 2\), not \(2, 2\)",
        ),
        ({"element_matrices": 1j * K}, TypeError, "real"),
        ({"element_matrices": K.astype(np.float32)}, TypeError, "out must be float32"),
        ({"element_matrices": A.data.reshape(K.shape)}, ValueError, "shares memory"),
        ({"element_matrices": [K, K], "diagonal": np.ones((3, 2))}, ValueError, "batch of 2"),
        ({"diagonal": [1, 2, 3]}, ValueError, "diagonal must have shape"),
        ({"diagonal": np.ones((3, 2))}, ValueError, r"out must have shape \(3, 4\)"),
        ({"out": A.data}, TypeError, "a matrix that assemble returned"),
        ({"out": bs.CSR(A, uplo="L")}, ValueError, "another pattern"),
    ]:
        with pytest.raises(error, match=message):
            asm.assemble(**{"element_matrices": 2 * K, "out": A} | arguments)
    assert A.data.tolist() == [1, 1, 1, 1]
    with pytest.raises(ValueError, match="a list of 2 arrays"):
        bs.Assembler(2, [[[0, 1]], [[0]]]).assemble(np.ones((2, 1, 2, 2)))
