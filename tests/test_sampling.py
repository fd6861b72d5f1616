"""A default run keeps every pair of a test's parameters, and every case of a list."""

import itertools

import pytest

from tests.environment import run_python
from tests.sampling import cover

SUITE = """
import pytest

@pytest.fixture(params="abc")
def place(request): ...

@pytest.mark.parametrize(("x", "y", "z"), [(i % 2, i // 2 % 2, i // 4) for i in range(8)])
def test_list(place, x, y, z): ...

@pytest.mark.parametrize("x", [[0], [1], [2]])
@pytest.mark.parametrize("where", ["cpu", "executor", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_product(place, where, x): ...
"""


def pairs_in(rows):
    return {pair for row in rows for pair in itertools.combinations(enumerate(row), 2)}


@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 14, 3, 2), (4, 2, 3, 5, 2)], ids=str)
def test_a_cover_is_small_and_has_every_pair(sizes):
    rows = list(itertools.product(*map(range, sizes)))
    kept = [rows[place] for place in cover(rows, "seed")]
    assert pairs_in(kept) == pairs_in(rows)
    assert len(kept) <= 1.5 * sorted(sizes)[-1] * sorted(sizes)[-2]


def test_only_products_are_sampled_and_a_real_gpu_gets_them_whole(tmp_path):
    (suite := tmp_path / "test_suite.py").write_text(SUITE)
    script = """
        import sys, pytest
        pytest.main(["--collect-only", "-q", "-p", "tests.conftest", sys.argv[1]])
    """
    quick, thorough = (
        run_python(script, suite, BLOCKSOLVE_THOROUGH=value, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        for value in ("", "1")
    )
    assert quick.count("::test_list") == thorough.count("::test_list") == 24
    assert quick.count("-gpu-") == thorough.count("-gpu-") == 9
    assert 9 <= quick.count("::test_product") - 9 < thorough.count("::test_product") - 9 == 18
