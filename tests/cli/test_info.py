"""`blocksolve info` and its picture, and `blocksolve devices`."""

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import blocksolve as bs
from blocksolve.cli import density
from blocksolve.cli.pictures import COLOURS
from blocksolve.direct.plan import BLOCK_KINDS


@pytest.fixture
def mixed(rng):
    """Two lone rows, a dense block of 3 rows with a hole, and a ring of 35, all shuffled."""
    ring = 3 * np.eye(35) - np.roll(np.eye(35), 1, 0) - np.roll(np.eye(35), 1, 1)
    A = scipy.linalg.block_diag(np.eye(2), [[3, 1, 1], [1, 3, 0], [1, 0, 3]], ring)
    order = rng.permutation(len(A))
    return A[order][:, order]


def test_info_gives_the_classes_and_each_orderings_cost(command, mixed):
    np.save("M.npy", mixed)
    report = command("info M.npy --json").report
    assert (report["shape"], report["nnz"], report["symmetry"]) == ([40, 40], 114, "symmetric")
    assert report["blocks"] == {
        "diagonal": {"count": 2, "rows": 2, "largest": 1},
        "dense": {"count": 1, "rows": 3, "largest": 3},
        "sparse": {"count": 1, "rows": 35, "largest": 35},
    }
    assert list(report["orderings"]) == ["auto", "natural", "rcm", "amd", "metis"]
    # A ring fills in as a triangulated polygon, with 2 n − 3 edges, whatever the order.
    entries, flops = 2 + 6 + 35 + 67, 2 + 14 + 33 * 9 + 4 + 1
    for cost in filter(None, report["orderings"].values()):
        assert (cost["factor_nnz"], cost["flops"], cost["fill"]) == (entries, flops, entries / 77)
    assert f"{entries}  1.43    {flops}" in command("info M.npy --ordering amd").out


@pytest.mark.parametrize(
    ("matrix", "flags", "symmetry"),
    [
        ([[4, 1], [1 + 2e-16, 3]], "", "symmetric"),
        ([[1e-30, 1], [1 + 2e-16, 1e-30]], "", "symmetric"),
        ([[4, 0], [1, 3]], "", "lower"),
        ([[4, 0], [1, 3]], "--uplo L", "symmetric"),
        ([[4, 1], [0, 3]], "", "upper"),
        ([[0, 1], [-1, 0]], "", "skew"),
        ([[4, 1], [2, 3]], "", "pattern"),
        ([[1, 1, 0], [0, 1, 0], [1, 0, 1]], "", "none"),
        ([[1, 2, 3]], "", "rectangular"),
        (np.ones((0, 0)), "", "symmetric"),
    ],
)
def test_info_tells_the_symmetry(matrix, flags, symmetry, command):
    np.save("M.npy", matrix)
    assert command(f"info M.npy {flags} --json").report["symmetry"] == symmetry
    assert command(f"info M.npy {flags}").status == 0


@pytest.mark.parametrize("name", ["convective", "shifted"])
def test_info_gives_the_cost_of_an_lu_whose_rows_are_matched(name, command, matrices):
    """Both are tridiagonal once their rows are in order, so nothing fills in."""
    report = command(f"info {name}.npy --ordering natural --json --plot M.png").report
    cost = report["orderings"]["natural"]
    assert (cost["factor_nnz"], cost["fill"], cost["flops"]) == (88, 1, 2 * (29 * 4 + 1))
    assert report["structurally_singular"] is False
    text = command(f"info {name}.npy").out
    assert "factor      LU" in text
    assert "gmres" not in text


@pytest.mark.parametrize(
    ("matrix", "advice", "singular"),
    [
        ([[2, 1], [1, 2]], "Cholesky if it is positive definite", False),
        ([[2, 1], [1, 0]], "factor      LDLᵀ", False),
        ([[2, 0], [1, 0]], "--uplo L if the matrix is symmetric, or solve with --assume-a", None),
        ([[2, 1, 1], [1, 0, 0], [1, 0, 0]], "singular    by its zeros", True),
        ([[2, 1, 1], [3, 0, 0], [1, 0, 0]], "singular    by its zeros", True),
    ],
)
def test_info_tells_what_a_direct_solve_will_do(matrix, advice, singular, command):
    np.save("M.npy", matrix)
    assert advice in command("info M.npy").out
    assert command("info M.npy --json").report["structurally_singular"] is singular


def test_info_finds_the_block_size_and_counts_what_is_not_finite(command, system):
    A = np.kron(system[0], np.ones((3, 3)))
    A[4, 4] = np.nan
    np.save("M.npy", A)
    report = command("info M.npy --json").report
    assert (report["blocksize"], report["non_finite"]) == (3, 1)


@pytest.mark.parametrize("ordering", ["natural", "amd"])
def test_the_factors_image_is_the_pattern_of_lapacks_factor(ordering, mixed):
    A = scipy.sparse.csr_array(mixed)
    plan = bs.analyze(A, ordering=ordering)
    order = np.concatenate([plan.perm[np.isin(plan.perm, block.rows)] for block in plan.blocks])
    kind = np.concatenate([[BLOCK_KINDS.index(block.kind)] * block.size for block in plan.blocks])
    pattern = np.linalg.cholesky(mixed[order][:, order]) != 0
    pattern |= np.tril(np.outer(kind == 1, kind == 1))
    expected = [pattern * (kind == k)[:, None] for k in range(len(BLOCK_KINDS))]
    np.testing.assert_array_equal(density.factor_density(A, plan), expected)


def test_a_factor_too_large_to_store_is_drawn_from_a_sample_of_its_rows(monkeypatch):
    monkeypatch.setattr(density, "COUNTED_ENTRIES", 10**7)
    n = 40_000
    hub = scipy.sparse.csr_array((np.ones(n), (np.zeros(n, int), np.arange(n))), (n, n))
    A = hub + hub.T
    plan = bs.analyze(A, ordering="natural")
    counts = density.factor_density(A, plan).sum(axis=0)
    assert counts.sum() == pytest.approx(n * n / 2, rel=0.01)
    assert counts[np.tril_indices(density.PIXELS)].all()
    assert density.matrix_density(A, plan).sum() == A.nnz


def test_the_picture_has_each_class_in_its_colour_in_both_panels(command, mixed):
    np.save("M.npy", mixed)
    assert command("info M.npy --plot M.png").status == 0
    image = matplotlib.image.imread("M.png")[..., :3]
    for panel in np.array_split(image[: len(image) * 9 // 10], 2, axis=1):  # above the legend
        for colour in map(matplotlib.colors.to_rgb, COLOURS.values()):
            assert (abs(panel - colour).max(axis=2) < 0.01).any()


def test_devices_lists_the_cpu_and_a_working_gpu(command, cuda_target):
    cpu, gpu = command("devices --json").report["devices"][:2]
    assert (cpu["name"], cpu["available"], cpu["threads"]) == ("cpu", True, bs.get_num_threads())
    assert (gpu["name"], gpu["available"]) == ("cuda:0", True)
    assert gpu["model"] in command("devices").out
