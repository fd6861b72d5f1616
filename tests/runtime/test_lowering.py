"""A compiled loop over a range takes the turns that Python's does."""

import itertools

import numba
import numpy as np
import pytest

from blocksolve._runtime.jit import Compiler


def turns(start, stop, step, seen):
    count, last = 0, -99
    for last in range(start, stop, step):
        seen[count] = last
        count += 1
    for k, i in enumerate(range(start, stop)):
        for j in range(k):
            if j > 2:
                break
            seen[-1] += i * j
    return count, last


@pytest.mark.parametrize("integer", [np.int32, np.int64])
def test_every_direction_and_every_empty_range(integer):
    compiled = numba.njit(turns, pipeline_class=Compiler)
    for bounds in itertools.product([-4, 0, 1, 7], [-5, 0, 1, 8], [-3, -1, 1, 2, 20]):
        ours, pythons = np.zeros((2, 20), np.int64)
        assert compiled(*map(integer, bounds), ours) == turns(*bounds, pythons)
        assert np.array_equal(ours, pythons)
    for start, stop in (5, 0), (0, 0), (0, 1):
        assert compiled(*map(integer, (start, stop, 0)), ours) == (0, -99)
