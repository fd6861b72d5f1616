"""The card, and its two ceilings: the bandwidth of a copy, and the rate of a matrix product."""

from functools import partial

import cupy
import numpy as np

from bench import problems
from bench.accuracy import product_check
from bench.gpu.timing import poison, time_calls
from bench.gpu.workloads import Jobs, Result, Sizes

PROPERTIES = "major", "minor", "multiProcessorCount", "totalGlobalMem", "l2CacheSize"


def jobs(sizes: Sizes) -> Jobs:
    yield describe
    yield partial(copy, sizes.copied_floats)
    for dtype in (np.float32, np.float64):
        yield partial(multiply, sizes.multiplied_rows, dtype)


def describe() -> Result:
    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    card = {"name": properties["name"].decode(), "driver": cupy.cuda.runtime.driverGetVersion()}
    return {"card": card | {name: properties[name] for name in PROPERTIES}}


def copy(count: int) -> Result:
    host = problems.vectors(count, dtype=np.float32)
    source, target = cupy.asarray(host), cupy.empty(count, np.float32)

    def step() -> None:
        target.data.copy_from_device_async(source.data, host.nbytes)

    timing = time_calls([step] * 4, partial(poison, [target]))
    np.testing.assert_array_equal(target.get(), host)
    rate = 2 * host.nbytes / timing["seconds"]  # read and written
    return {"work": "ceiling", "solver": "bytes", "error": 0.0, "rate": rate, **timing}


def multiply(n: int, dtype: type) -> Result:
    host = problems.vectors(n, n, dtype=dtype)
    A, square = cupy.asarray(host), cupy.empty((n, n), dtype)
    timing = time_calls([lambda: cupy.matmul(A, A, out=square)], partial(poison, [square]))
    error = product_check(host, host[:, -1])(square.get()[:, -1])
    rate = 2 * n**3 / timing["seconds"]
    return {"work": "ceiling", "solver": host.dtype.name, "error": error, "rate": rate, **timing}
