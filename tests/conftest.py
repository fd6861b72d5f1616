"""Fixtures that run one test on every back end, in both types, with every method, and so on."""

import gc

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.backends.cpu.runtime import threads
from tests import compiling, sampling
from tests.environment import THOROUGH
from tests.problems import FAMILIES
from tests.targets import open_target
from tests.thresholds import LOWERED

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_configure(config):
    gc.set_threshold(50_000)  # compiling makes millions of objects, and collecting them is slow
    compiling.share()
    config.addinivalue_line("markers", "gpu: runs on a real GPU, and is skipped without one")


@pytest.hookimpl(tryfirst=True)  # before -k and -m, so that they choose from the same sample
def pytest_collection_modifyitems(config, items):
    if not THOROUGH:
        dropped = sampling.left_out(item for item in items if not item.get_closest_marker("gpu"))
        config.hook.pytest_deselected(items=[item for item in items if item in dropped])
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(params=["cpu", "executor", GPU])
def target(request):
    """Every place that computes. Keep problems small: the executor is slow."""
    with open_target(request.param) as opened:
        yield opened


@pytest.fixture(params=["cpu", GPU])
def fast_target(request):
    """The targets that can take a large problem."""
    with open_target(request.param) as opened:
        yield opened


@pytest.fixture(params=["executor", GPU])
def cuda_target(request):
    """The targets whose memory is not the host's."""
    with open_target(request.param) as opened:
        yield opened


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=list(FAMILIES))
def family(request):
    """The name of a problem for each family of kernels, and of one that needs them all."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(2718)


@pytest.fixture
def set_threads(monkeypatch):
    """`bs.set_num_threads` for one test, during which even the smallest job is shared out."""
    monkeypatch.setattr(threads, "NANOSECONDS_PER_WORKER", 1)
    before = bs.get_num_threads()
    yield bs.set_num_threads
    bs.set_num_threads(before)


@pytest.fixture(scope="module", autouse=True)
def _freeze_the_heap():
    """Compilers leave millions of objects, which each of a test's collections would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def quantized_at_any_size(monkeypatch):
    """Solvers leave a small quantized matrix alone, and so would never show it to the executor."""
    for module, constant, value in LOWERED["integers"]:
        monkeypatch.setattr(module, constant, value)


@pytest.fixture
def empty_cache():
    bs.cache_clear()
    yield
    bs.cache_clear()


@pytest.fixture(params=["cg", "bicgstab", "gmres", "minres"])
def method(request):
    return request.param


@pytest.fixture(params=["cg", "minres"])
def symmetric_method(request):
    return request.param


@pytest.fixture(params=["identity", "jacobi", "sgs", "ilu0"])
def kind(request):
    return request.param


@pytest.fixture(params=["jacobi", "sgs", "ilu0"])
def inverting_kind(request):
    """The preconditioners that read their matrix's values."""
    return request.param
