"""Where a GPU's work goes: on its current stream, whichever GPU is current, or into a graph."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from blocksolve.backends.cuda.runtime.interop import capturing_library

_CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906
_CAPTURING_STREAMS = {"PyTorch": "torch.cuda.current_stream()", "Warp": "wp.get_stream()"}
_ALREADY_CURRENT = contextlib.nullcontext()


class Launch(NamedTuple):
    """What CuPy is given. Made by `Kernel.prepare`, which has checked it."""

    function: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: list[Any]
    shared_bytes: int


class Streams:
    """The part of a `Device` that orders its work."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy = cupy
        self.index = index
        self.name = f"cuda:{index}"

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which this GPU is CuPy's current one."""
        cuda = self._cupy.cuda
        if cuda.runtime.getDevice() == self.index:
            return _ALREADY_CURRENT
        return cuda.Device(self.index)

    def queueing(self) -> contextlib.AbstractContextManager[Any]:
        """`activate`, for all that queues work. It raises if another library's graph misses it."""
        if capturing_library(self.index):
            self.is_capturing()
        return self.activate()

    def submit(self, launches: Iterable[Launch]) -> None:
        """Put them on the current stream, but for empty grids, of which CuPy would run a block."""
        with self.queueing():
            for function, grid, block, arguments, shared_bytes in launches:
                if 0 not in grid:
                    function(grid, block, tuple(arguments), shared_mem=shared_bytes)

    def current_stream(self) -> Any:
        return self._cupy.cuda.get_current_stream(self.index)

    @contextlib.contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """Make a CuPy stream of this GPU current for a while."""
        previous = self.current_stream()
        # CuPy enters and leaves a stream only while that stream's GPU is current.
        with self.activate():
            stream.__enter__()
        try:
            yield
        finally:
            with self.activate():
                stream.__exit__(None, None, None)
                previous.use()  # Leaving a `with` forgets a stream that was set by `use`.

    def is_capturing(self) -> bool:
        """Whether work goes into a graph. It raises if another stream's graph would miss it."""
        try:
            with self.activate():
                capturing = bool(self.current_stream().is_capturing())
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != _CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
                raise
            raise RuntimeError(
                "another stream is capturing a CUDA graph, but this call is on the default stream: "
                "make it inside `with bs.stream(s):`, where s is the stream that captures"
            ) from error
        if not capturing and (library := capturing_library(self.index)):
            raise RuntimeError(
                f"{library} is capturing a CUDA graph, which would lack this call on another "
                f"stream: make it inside `with bs.stream({_CAPTURING_STREAMS[library]}):`"
            )
        return capturing

    def synchronize(self) -> None:
        """Wait for the work on the current stream."""
        self._refuse_in_capture("wait for the GPU")
        with self.activate():
            self.current_stream().synchronize()

    def capture(self, issue: Callable[[], object]) -> Any:
        """Record what `issue` launches as a CuPy graph, and run none of it. See `Replay`."""
        with self.activate(), self.on_stream(self._cupy.cuda.Stream(non_blocking=True)):
            stream = self.current_stream()
            stream.begin_capture()
            try:
                issue()
            except BaseException:
                # An invalidated capture also fails to end, which must not hide the cause.
                with contextlib.suppress(RuntimeError):
                    stream.end_capture()
                raise
            return stream.end_capture()

    def launch_graph(self, graph: Any) -> None:
        with self.queueing():
            graph.launch(self.current_stream())

    def _refuse_in_capture(self, action: str) -> None:
        if self.is_capturing():
            raise RuntimeError(
                f"cannot {action} during CUDA graph capture: keep every array on {self.name}, "
                'pass out= and errors="status", and run the step once before capturing it'
            )


class Replay:
    """Runs a long, fixed sequence of launches for the price of one.

    Each call does what `issue` does: directly at first, and from then on as a CUDA graph. A graph
    freezes addresses and scalars and keeps no array alive, so `issue` must always make the same
    launches, on arrays that it holds references to. It may not allocate or read back.
    """

    def __init__(self, device: Streams, issue: Callable[[], object]) -> None:
        self._device = device
        self._issue = issue
        self._graph: Any = None

    def __call__(self) -> None:
        if self._device.is_capturing():
            # The launches join the caller's graph, into which ours could not be launched.
            self._issue()
        elif self._graph is None:
            self._issue()  # This compiles the kernels, which is not allowed during capture.
            self._graph = self._device.capture(self._issue)
        else:
            self._device.launch_graph(self._graph)
