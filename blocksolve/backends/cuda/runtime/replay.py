"""Run a long, fixed sequence of launches for the price of one."""

from collections.abc import Callable
from typing import Any

from blocksolve.backends.cuda.runtime.device import Device


class Replay:
    """Each call does what `steps` does: directly at first, and from then on as a CUDA graph.

    A graph freezes addresses and scalars and keeps no array alive, so `steps` must always issue
    the same launches, on arrays that it holds references to. It may not allocate or read back.
    """

    def __init__(self, device: Device, steps: Callable[[], object]) -> None:
        self._device = device
        self._steps = steps
        self._graph: Any = None

    def __call__(self) -> None:
        if self._device.is_capturing():
            # The launches join the caller's graph, into which ours could not be launched.
            self._steps()
        elif self._graph is None:
            self._steps()  # This compiles the kernels, which is not allowed during capture.
            self._graph = self._device.capture(self._steps)
        else:
            self._device.launch_graph(self._graph)
