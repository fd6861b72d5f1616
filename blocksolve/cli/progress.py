"""Times each phase of a command, and in a terminal shows the one that is running."""

import contextlib
import itertools
import shutil
import threading
import time
from collections.abc import Iterator
from typing import Any, Self, TextIO

from numba.core import event

# Work that ends sooner shows nothing, and a line that changes faster cannot be read.
REDRAW_SECONDS = 0.2


class Progress:
    """A context whose `seconds` has each phase's time, and Numba's apart as "compile".

    A thread draws the line, so that it moves while a kernel runs or compiles.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self.seconds: dict[str, float] = {}
        self.detail = ""  # shown after the phase's name
        self._terminal = stream if stream is not None and stream.isatty() else None
        self._phase, self._began = "start", time.perf_counter()
        self._compiler = _Compiler()
        self._done = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    @property
    def is_shown(self) -> bool:
        return self._terminal is not None

    def __enter__(self) -> Self:
        event.register("numba:compiler_lock", self._compiler)
        event.register("numba:compile", self._compiler)
        self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._painter.join()
        event.unregister("numba:compile", self._compiler)
        event.unregister("numba:compiler_lock", self._compiler)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase, self.detail, self._began = name, "", time.perf_counter()
        before = self._compiler.seconds
        yield
        spent = time.perf_counter() - self._began - (self._compiler.seconds - before)
        self.seconds[name] = self.seconds.get(name, 0.0) + max(spent, 0.0)
        self.seconds.pop("compile", None)  # to keep it last
        self.seconds["compile"] = self._compiler.seconds

    def _paint(self) -> None:
        if self._terminal is None:
            return
        spinner, width = itertools.cycle("|/-\\"), 0
        with contextlib.suppress(OSError):
            while not self._done.wait(REDRAW_SECONDS):
                line = f"{next(spinner)} {self._line()}"[: shutil.get_terminal_size().columns - 1]
                print(f"\r{line:{width}}", end="", file=self._terminal, flush=True)
                width = len(line)
            if width:
                print(f"\r{'':{width}}\r", end="", file=self._terminal, flush=True)

    def _line(self) -> str:
        detail = self.detail
        if self._compiler.depth["numba:compile"]:
            detail = f"compiling kernels, on first use only ({self._compiler.compiled} done)"
        return f"{self._phase}  {time.perf_counter() - self._began:.1f} s  {detail}".rstrip()


class _Compiler(event.Listener):
    """Follows Numba, which holds its lock both to compile a kernel and to load one from disk."""

    def __init__(self) -> None:
        self.depth = {"numba:compiler_lock": 0, "numba:compile": 0}
        self.seconds, self.compiled, self._began = 0.0, 0, 0.0
        self._lock = threading.Lock()

    def on_start(self, event: Any) -> None:
        with self._lock:
            if not any(self.depth.values()):
                self._began = time.perf_counter()
            self.depth[event.kind] += 1

    def on_end(self, event: Any) -> None:
        with self._lock:
            self.depth[event.kind] -= 1
            self.compiled += event.kind == "numba:compile"
            if not any(self.depth.values()):
                self.seconds += time.perf_counter() - self._began
