"""Fixtures that provide a GPU: the stand-in, and the real one where there is one."""

from pathlib import Path

import pytest

from blocksolve.backends.cuda.runtime.device import open_device
from tests.cuda_host import real_gpu_present, stand_in


@pytest.fixture
def machine():
    """The stand-in, installed: its settings, and its log of launches."""
    with stand_in() as installed:
        yield installed


@pytest.fixture
def host_device(machine):
    return open_device(0)


@pytest.fixture(params=["executor", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "executor":
        return request.getfixturevalue("host_device")
    if not real_gpu_present():
        pytest.skip("needs a GPU")
    return open_device(0)


@pytest.fixture
def cupy(device):
    """Whichever CuPy `device` is on."""
    import cupy

    return cupy


@pytest.fixture
def samples():
    return Path(__file__).parent / "samples"
