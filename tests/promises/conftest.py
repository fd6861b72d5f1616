import pytest

from tests.promises.jobs import JOBS


@pytest.fixture(params=list(JOBS))
def name(request):
    """Runs a test on every kind of step."""
    return request.param
