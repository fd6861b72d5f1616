"""Holds another library's memory until the kernels that were queued on it have run.

A call returns before its kernels run. If it had the last reference to a JAX or PyTorch array, that
library would hand the memory to new work on a stream of its own, which does not wait for ours.
"""

import collections
import contextlib
import threading
import weakref
from typing import Any

from blocksolve.backends.cuda.runtime.streams import Streams

# A host that runs further ahead than this many arrays waits for the oldest, so that a loop of
# temporaries cannot fill the card. It leaves about ten steps in the queue.
MOST_HELD = 32


class Loans:
    """One GPU's. Memory goes back when its view is dropped, or else when a later one is."""

    def __init__(self, device: Streams, cupy: Any) -> None:
        self._device, self._cupy = device, cupy
        self._dropped: collections.deque[tuple[Any, Any]] = collections.deque()  # with a stream
        self._in_use: collections.deque[tuple[Any, Any]] = collections.deque()  # with an event
        self._busy = threading.Lock()

    def hold(self, array: Any) -> None:
        """For a new import, which CuPy keeps alive as the `base` of all its views."""
        weakref.finalize(
            array, self._drop, array.data, self._device.current_stream()
        ).atexit = False

    def _drop(self, memory: Any, stream: Any) -> None:
        """This can run at any time, even inside itself. What it cannot do, the next one does."""
        self._dropped.append((memory, stream))
        if self._busy.acquire(blocking=False):
            try:
                # Asking about a stream would spoil a capture. Some captures show only by raising.
                with contextlib.suppress(RuntimeError), self._device.activate():
                    if not self._device.is_capturing():
                        self._release()
            finally:
                self._busy.release()

    def _release(self) -> None:
        dropped, in_use = self._dropped, self._in_use
        for _ in range(len(dropped)):
            memory, stream = dropped.popleft()
            if stream.is_capturing():
                dropped.append((memory, stream))
            elif not stream.done:
                in_use.append((memory, stream.record(self._cupy.cuda.Event(disable_timing=True))))
        while len(in_use) > MOST_HELD:
            in_use[0][1].synchronize()
            in_use.popleft()
        while in_use and in_use[0][1].done:
            in_use.popleft()
