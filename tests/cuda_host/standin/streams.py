"""Streams, events and graphs. Work runs as late as CUDA allows, so missing ordering shows."""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from tests.cuda_host.executor import KernelError
from tests.cuda_host.standin.machine import (
    MAX_DEVICES,
    CUDARuntimeError,
    Launch,
    getDevice,
    machine,
)


class Work(NamedTuple):
    """`run` must not hold device arrays, or a graph would keep them alive as no real one does."""

    run: Callable[[], object]
    allocations: tuple = ()
    launch: Launch | None = None


_lock = threading.RLock()
_busy = {}  # The queues with pending work, as an ordered set.
_capturing = set()


class Queue:
    """What a stream handle refers to."""

    def __init__(self, device, blocking=True):
        self.device = device
        self.blocking = blocking
        self.pending = collections.deque()
        self.issued = 0
        self.captured = None
        self.invalidated = False

    def submit(self, work):
        if self.captured is not None:
            references = tuple(weakref.ref(allocation) for allocation in work.allocations)
            self.captured.append(work._replace(allocations=references))
            return
        self.refuse_beside_capture()
        if work.launch:
            machine().launches.append(work.launch)
        with _lock:
            for other in list(_busy):
                if self._follows_implicitly(other):
                    self._append(other.marker())
            self._append(work.run)

    def marker(self):
        """Return a function that runs everything submitted so far."""
        count = self.issued

        def run():
            with _lock:
                while self.issued - len(self.pending) < count:
                    self.pending.popleft()()
                if not self.pending:
                    _busy.pop(self, None)

        return run

    def synchronize(self, action="synchronizing"):
        self.refuse_in_capture(action)
        self.submit(Work(lambda: None))
        self.marker()()

    def refuse_in_capture(self, action):
        if self.captured is not None:
            self.invalidated = True
            raise RuntimeError(f"{action} is not permitted during stream capture")

    def refuse_beside_capture(self):
        """The default stream may not be used, or asked about, while a blocking one captures."""
        if self is _default_queues[self.device] and any(map(self._follows_implicitly, _capturing)):
            raise CUDARuntimeError(906)

    def _append(self, run):
        self.pending.append(run)
        self.issued += 1
        _busy[self] = None

    def _follows_implicitly(self, other):
        """The default stream and the blocking streams of one device wait for each other."""
        pair = (self, other)
        legacy = _default_queues[self.device]
        return (
            other is not self
            and legacy in pair
            and all(queue.blocking and queue.device == self.device for queue in pair)
        )


_default_queues = [Queue(device) for device in range(MAX_DEVICES)]
_queues = weakref.WeakValueDictionary()
_handles = itertools.count(0x1000, 0x10)


def queue_of(handle):
    if handle in (0, 1):  # 1 is cudaStreamLegacy.
        return _default_queues[getDevice()]
    if handle not in _queues:
        raise CUDARuntimeError(400)
    return _queues[handle]


def active_queue(stream=None):
    """Return the queue of `stream` or of the current one, which must be on the current device."""
    queue = queue_of((stream or get_current_stream()).ptr)
    if queue.device != getDevice():
        raise CUDARuntimeError(400)
    return queue


def finish_all_work():
    for queue in list(_busy):
        queue.marker()()


def discard_all_work():
    with _lock:
        for queue in _busy:
            queue.pending.clear()
        _busy.clear()
        _capturing.clear()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._reach = lambda: None
        self._queue = self._capture = None

    def record(self, stream=None):
        queue = active_queue(stream)
        self._reach, self._capture = queue.marker(), queue.captured
        self._queue, self._count = queue, queue.issued

    @property
    def done(self):
        for queue in _capturing:  # as in PyTorch's and Warp's modes of capture
            queue.refuse_in_capture("asking about an event")
        return self._queue is None or self._queue.issued - len(self._queue.pending) >= self._count

    def synchronize(self):
        self._reach()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = 0, -1
        if not null:
            self.ptr, self.device_id = next(_handles), getDevice()
            self._owner = _queues[self.ptr] = Queue(self.device_id, blocking=not non_blocking)

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        stream._owner, stream.ptr = obj, obj.__cuda_stream__()[1]
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        if self.device_id not in (-1, getDevice()):
            raise RuntimeError("the stream's device is not the current device")
        _current.stacks[getDevice()].append(self)
        return self.use()

    def __exit__(self, *exception):
        stack = _current.stacks[getDevice()]
        if stack[-1] is not self:
            raise RuntimeError("a stream was left out of turn, or under another device")
        stack.pop()
        stack[-1].use()  # As in CuPy, a stream that was set by `use` is forgotten.

    def use(self):
        _current.used[getDevice()] = self
        return self

    def synchronize(self):
        queue_of(self.ptr).synchronize()

    @property
    def done(self):
        queue = queue_of(self.ptr)
        queue.refuse_in_capture("asking about the stream")
        return not queue.pending

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        queue = queue_of(self.ptr)
        if event._capture is not queue.captured:
            queue.invalidated = queue.captured is not None
            raise RuntimeError("a wait may not cross the boundary of a stream capture")
        if queue.captured is None:
            queue.submit(Work(event._reach))

    def is_capturing(self):
        queue = queue_of(self.ptr)
        queue.refuse_beside_capture()
        if queue.invalidated:
            raise RuntimeError("an error has invalidated the stream capture")
        return queue.captured is not None

    def begin_capture(self):
        if self.ptr in (0, 1):
            raise RuntimeError("the default stream cannot be captured")
        queue = queue_of(self.ptr)
        queue.refuse_in_capture("beginning a capture")
        queue.captured = []
        _capturing.add(queue)

    def end_capture(self):
        queue = queue_of(self.ptr)
        captured, invalidated = queue.captured, queue.invalidated
        queue.captured, queue.invalidated = None, False
        _capturing.discard(queue)
        if invalidated or captured is None:
            raise CUDARuntimeError(901)
        return Graph(captured)


Stream.null = Stream(null=True)


class _Current(threading.local):
    def __init__(self):
        self.stacks = [[Stream.null] for _ in range(MAX_DEVICES)]
        self.used = [Stream.null] * MAX_DEVICES


_current = _Current()


def get_current_stream(device_id=-1):
    return _current.used[getDevice() if device_id == -1 else device_id]


class Graph:
    def __init__(self, captured):
        self._captured = captured

    def launch(self, stream=None):
        queue = active_queue(stream)
        queue.refuse_in_capture("launching a graph")
        for work in self._captured:
            if any(reference() is None for reference in work.allocations):
                user = work.launch.instance if work.launch else "a copy or fill"
                raise KernelError(f"{user} is replayed on an array that has been freed")
        machine().graph_launches += 1
        for work in self._captured:
            queue.submit(work)
