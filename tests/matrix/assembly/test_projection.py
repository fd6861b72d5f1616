"""`assemble(project=True)`, against `numpy.linalg.eigh`."""

import pickle

import numpy as np
import pytest

import blocksolve as bs
from bench.tetrahedra import neo_hookean, tetrahedra
from blocksolve.backends.cpu.assembly.projection import LARGE_ROWS
from blocksolve.backends.cuda.assembly.projection import FILE
from blocksolve.backends.cuda.runtime.device import open_device
from tests.backends.cuda.direct.test_capture import capture
from tests.matrix.assembly.test_assembler import NODES, dense_sum, element_matrices, mesh
from tests.oracles import assert_close, assert_same_bits
from tests.promises.watching import no_set_up
from tests.targets import fetch


def nearest(K):
    K = K.astype(np.float64)
    values, vectors = np.linalg.eigh((K + K.swapaxes(-1, -2)) / 2)
    return (vectors * np.maximum(values, 0)[..., None, :]) @ vectors.swapaxes(-1, -2)


def apart(count, m):
    """An assembler whose elements share no node, so that its values are their matrices."""
    return bs.Assembler(count * m, np.arange(count * m).reshape(count, m))


def project(target, K):
    given = target.put(K)
    result = fetch(apart(*K.shape[:2]).assemble(given, project=True).data).reshape(K.shape)
    assert fetch(given).tobytes() == K.tobytes()
    return result


def assert_nearest(projected, K):
    """Each to LAPACK's test ratio, by its own norm."""
    assert_same_bits(projected, projected.swapaxes(1, 2))
    norms = np.linalg.norm(K.astype(np.float64), 2, axis=(1, 2))
    errors = abs(projected - nearest(K)).max(axis=(1, 2))
    assert (errors <= 30 * np.finfo(K.dtype).eps * norms).all()


def hard_cases(rng, m):
    """Clusters, null spaces, graded spectra, and matrices that are already partly reduced."""
    k, Q = np.arange(m), np.linalg.qr(rng.standard_normal((m, m)))[0]
    signs, band = (-1.0) ** (k + 1), np.eye(m, k=1) + np.eye(m, k=-1)
    spectra = signs, signs * 0.01**k, -1.0 * (k == 0), np.where(k, 1, -1e-4), signs * (k > m // 2)
    G = rng.standard_normal((m, m))
    return np.array(
        [
            *((Q * spectrum) @ Q.T for spectrum in spectra),
            G,
            G @ G.T,
            G * np.outer(0.001**k, 0.001**k),
            G * np.outer(0.001 ** k[::-1], 0.001 ** k[::-1]),
            G * (k[:, None] % 3 == k % 3),
            G * (k[:, None] // 3 == k // 3),
            band,
            band + np.diag(abs(k - m // 2) - 2.0),
            1e-7 * band - np.eye(m),
            1e-15 * band + np.diag(signs),
            np.diag(signs),
            np.ones((m, m)) - np.eye(m),
            -np.ones((m, m)),
            np.zeros((m, m)),
        ]
    )


def solid(count, dtype):
    """Tetrahedra, of which the even ones are indefinite and the odd ones have a null space."""
    points, elements = tetrahedra(count)
    K = neo_hookean(points[elements], np.arange(count) % 2 == 0)
    return (K + K.swapaxes(1, 2)).astype(dtype)


@pytest.mark.parametrize("m", [1, 2, 3, 6, 9, 12, 35])
def test_each_element_becomes_the_nearest_semidefinite_one(target, rng, dtype, m):
    K = hard_cases(rng, m).astype(dtype)[:: 5 if target.machine and m > 12 else 1]
    assert_nearest(project(target, K), K)


def test_a_few_large_elements(fast_target, rng):
    K = hard_cases(rng, LARGE_ROWS + 1)[[0, 5, 6]]
    assert_nearest(project(fast_target, K), K)


def test_elements_that_do_not_fit_in_shared_memory(cuda_target, rng, monkeypatch):
    K = hard_cases(rng, 5)
    expected = project(cuda_target, K)
    kernel = open_device().kernel(FILE, "project_elements<double>")
    monkeypatch.setattr(kernel, "max_shared_bytes", 100)
    assert_same_bits(project(cuda_target, K), expected)


def test_a_semidefinite_element_keeps_its_bits(target, dtype):
    K = solid(12, dtype)
    projected = project(target, K)
    assert_nearest(projected, K)
    assert np.array_equal(projected[1::2], K[1::2])
    assert (np.linalg.eigvalsh(K[::2])[:, 0] < -0.01).all()


def test_any_scale_gives_the_same_digits(target, dtype):
    K, limits = solid(4, dtype), np.finfo(dtype)
    K /= 2 * abs(K).max()
    K[abs(K) < 1e-4] = 0
    expected = project(target, K)
    for power in limits.minexp + 40, limits.maxexp // 2 + 9, limits.maxexp:
        assert_same_bits(project(target, np.ldexp(K, power)), np.ldexp(expected, power))


def test_the_ends_of_the_range(target, dtype):
    limits, flip = np.finfo(dtype), np.array([[0, 1], [1, 0]], dtype)
    K = np.array([limits.max * flip, limits.max * np.eye(2, dtype=dtype), 4 * limits.tiny * flip])
    expected = [np.full((2, 2), 0.5), np.eye(2), np.full((2, 2), 0.5)]
    assert_close(project(target, K) / K.max(axis=(1, 2), keepdims=True), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_element_that_is_not_finite_spoils_only_itself(target, dtype, bad):
    K = solid(6, dtype)
    expected = project(target, K)
    K[0, 2, 7] = K[1, 4, 4] = K[2] = bad
    projected = project(target, K)
    assert np.isnan(projected[:3]).all()
    assert_same_bits(projected[3:], expected[3:])


def test_no_bit_depends_on_the_threads_or_on_the_other_elements(
    fast_target, rng, dtype, set_threads
):
    K = np.concatenate([solid(150, dtype), *(hard_cases(rng, 12).astype(dtype) for _ in range(4))])
    set_threads(1)
    expected = project(fast_target, K)
    for threads in 1, 2, 5:
        set_threads(threads)
        order = rng.permutation(len(K))
        assert_same_bits(project(fast_target, K[order]), expected[order])
    for k in range(len(K) - 20, len(K)):
        assert_same_bits(project(fast_target, K[k : k + 1]), expected[k : k + 1])


def test_lists_batches_fixed_rows_and_the_diagonal(target, rng):
    groups, fixed = [*mesh(rng), np.zeros((0, 2), int)], rng.random(NODES) < 0.2
    asm = bs.Assembler(NODES, groups, fixed=fixed)
    K = [element_matrices(rng, elements, 1, 2) for elements in groups]
    K[1], K[2] = K[1][0].astype(np.float32), K[2].swapaxes(2, 3)  # shared and cast; strided
    diagonal = -rng.random(NODES)
    A = asm.assemble([target.put(K[0]), *K[1:]], diagonal=diagonal, project=True)
    for world in range(2):
        parts = [nearest(k[world] if k.ndim == 4 else k) for k in K]
        whole = dense_sum(groups, parts, 1) + np.diag(diagonal)
        dense = A.to_scipy(world).toarray()
        assert_close(dense, whole * np.outer(~fixed, ~fixed) + np.diag(fixed))
        assert np.array_equal(dense, dense.T)
    copy = pickle.loads(pickle.dumps(asm))
    again = copy.assemble([target.put(K[0]), *K[1:]], diagonal=diagonal, project=True)
    assert_same_bits(fetch(again.data), fetch(A.data))
    assert asm.assemble([target.put(K[0][:0]), K[1], K[2][0], K[3][0]], project=True).batch == 0


def test_a_second_step_has_no_set_up(fast_target):
    asm, K = apart(500, 12), fast_target.put(solid(500, np.float64))
    A = asm.assemble(K, project=True)
    with no_set_up():
        assert asm.assemble(K, project=True, out=A) is A


def test_a_captured_step_reads_the_values_of_the_moment(cuda_target, rng):
    asm, K = apart(5, 3), rng.standard_normal((5, 3, 3))
    given = cuda_target.put(K)
    A = asm.assemble(given, project=True)
    graph = capture(cuda_target.xp, lambda: asm.assemble(given, project=True, out=A))
    asm.assemble(cuda_target.put(np.ones((4, 5, 3, 3))), project=True)  # outgrows the buffer
    cuda_target.overwrite(given, -K)
    graph.launch()
    assert_nearest(fetch(A.data).reshape(K.shape), -K)
