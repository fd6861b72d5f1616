"""The places where a test computes: the CPU, the host executor and a real GPU."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import pytest

import blocksolve as bs
from tests.cuda_host import real_gpu_present, stand_in


class Target(NamedTuple):
    device: str  # what `device=` takes, and what a matrix reports
    xp: Any  # NumPy, CuPy or its stand-in
    machine: Any = None  # the stand-in's settings and log

    def put(self, array):
        """A new, contiguous copy on the device."""
        return self.xp.asarray(np.array(array, order="C"))

    def blank(self, shape, dtype):
        """An array for `out=`, in which an entry that is never written stands out."""
        return self.put(np.full(shape, -7e7, dtype))

    def overwrite(self, array, contents):
        """Edit an array on the device in place."""
        self.xp.copyto(array, self.put(contents))

    def holds(self, array):
        return type(array) is self.xp.ndarray

    def factor(self, A, **options):
        return bs.factor(A, device=self.device, **options)

    def solve(self, F, b):
        """`F.solve` on the device, from and to the host."""
        return fetch(F.solve(self.put(b)))

    def multiply(self, A, x):
        """`A @ x` on the device, from and to the host."""
        return fetch(A @ self.put(x))


def fetch(array):
    """A copy on the host, from any device."""
    return array.copy() if isinstance(array, np.ndarray) else array.get()


@contextlib.contextmanager
def open_target(name):
    if name == "cpu":
        yield Target("cpu", np)
        return
    if name == "gpu" and not _has_gpu():
        pytest.skip("needs a GPU")
    with stand_in() if name == "executor" else contextlib.nullcontext() as machine:
        import cupy

        yield Target("cuda:0", cupy, machine)


_has_gpu = functools.cache(real_gpu_present)
