"""Timing with events, on CuPy's current stream, over inputs that are rotated past the L2 cache."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from bench.gpu.workloads import Result

Step = Callable[[], object]

# The cache does not evict in strict order, so the inputs together are several times its size.
CACHES_OF_INPUT = 3
SAMPLES = 15
# A slow peer stops after two samples past the first limit, or after one past the second.
ENOUGH_SECONDS, TOO_LONG_SECONDS = 2, 8
# Filling this many caches' worth of memory keeps the GPU busy for a millisecond or so, while the
# host queues the timed calls. So neither a graph's launch nor a peer's Python is charged.
CACHES_OF_HEAD_START = 64
# Steps this short would feel the cache writing that fill back, so they run once untimed after it.
SHORT_SECONDS = 0.01


def cache_bytes() -> int:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["l2CacheSize"]


def scales(input_bytes: int) -> list[float]:
    """A factor for the values of each copy of the input.

    Neighbours differ, so that a stale factor fails its check. Powers of two scale exactly.
    """
    copies = max(2, math.ceil(CACHES_OF_INPUT * cache_bytes() / input_bytes))
    return [2.0 ** (index % 4) for index in range(copies)]


def poison(arrays: Sequence[Any]) -> None:
    """Fill with NaN, so that an entry which is never written fails its check."""
    for array in arrays:
        array.data.memset_async(0xFF, array.nbytes)


def time_graph(steps: Sequence[Step], reset: Step) -> Result:
    """The time of one step, from replays of a graph that holds them all."""
    for step in steps:
        step()  # compiles and allocates, which a capture may not
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        for step in steps:
            step()
    finally:
        graph = stream.end_capture()
    return time_replays(graph.launch, len(steps), reset)


def time_replays(launch: Step, count: int, reset: Step) -> Result:
    """The same for a ready graph of `count` steps."""
    return _sample([launch], count, reset) | {"method": "graph replays"}


def time_calls(steps: Sequence[Step], reset: Step = lambda: None, in_place: bool = False) -> Result:
    """The time of one step, for those that cannot be captured. One `in_place` spends its input."""
    return _sample(steps, len(steps), reset, in_place) | {"method": "events around calls"}


def _sample(steps: Sequence[Step], count: int, reset: Step, in_place: bool = False) -> Result:
    """`reset` runs before each sample, untimed. The first sample warms up, unless it is slow."""
    ballast = cupy.empty(CACHES_OF_HEAD_START // 4 * cache_bytes(), np.uint8)
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    totals: list[float] = []
    while len(totals) <= SAMPLES:
        reset()
        poison([ballast] * 4)
        if totals and totals[-1] < SHORT_SECONDS and not in_place:
            for step in steps:
                step()
        start.record()
        for step in steps:
            step()
        stop.record()
        stop.synchronize()
        totals.append(cupy.cuda.get_elapsed_time(start, stop) / 1000)
        if sum(totals) > (ENOUGH_SECONDS if len(totals) > 1 else TOO_LONG_SECONDS):
            break
    samples = [total / count for total in totals[1:] or totals]
    return {"seconds": statistics.median(samples), "samples": samples, "steps": count}
