"""A batch may hold more than 2³¹ values."""

import mmap
import sys

import numpy as np
import pytest

import blocksolve as bs

MAP_NORESERVE = 0x4000


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped but never touched")
@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_the_last_worlds_read_their_own_values(method):
    # Nearly all slots lie in the triangle that is not read, so few pages are ever touched.
    slots, worlds = 2**20, 2**11 + 4
    memory = mmap.mmap(-1, 4 * worlds * slots, mmap.MAP_PRIVATE | MAP_NORESERVE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    values = np.frombuffer(memory, np.float32).reshape(worlds, slots)
    scale = np.arange(1, worlds + 1)[:, None]
    values[:, [0, -2, -1]] = scale * [4, 1, 3]
    A = bs.CSR((values, np.r_[0, np.ones(slots - 3, int), 0, 1], [0, slots - 2, slots]), uplo="L")
    x = bs.factor(A, method=method, errors="status").solve(scale * [5, 4])
    np.testing.assert_allclose(x, 1, rtol=8 * np.finfo(np.float32).eps)
