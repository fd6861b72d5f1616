"""Times each phase of a command, and in a terminal shows the one that is running."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from typing import Any, TextIO

from numba.core import event

# A count that changes faster cannot be read.
REDRAW_SECONDS = 0.2


class Progress(event.Listener):
    """`seconds` has each phase's time, and Numba's apart as "compile"."""

    def __init__(self, stream: TextIO | None) -> None:
        self.seconds: dict[str, float] = {}
        self.is_shown = stream is not None and stream.isatty()
        self._stream, self._phase, self._line, self._drawn = stream, "", "", 0.0

    @contextlib.contextmanager
    def phase(self, name: str, detail: str = "") -> Iterator[None]:
        self._phase, compiling, began = f"{name}  {detail}".rstrip(), [0.0], time.perf_counter()
        self._draw(self._phase)
        try:
            # Numba holds this lock both to compile a kernel and to load one from disk.
            with (
                event.install_timer("numba:compiler_lock", compiling.append),
                event.install_listener("numba:compile", self),
            ):
                yield
        finally:
            self._draw("")
        spent = time.perf_counter() - began - sum(compiling)
        self.seconds[name] = self.seconds.get(name, 0.0) + spent
        self.seconds["compile"] = self.seconds.pop("compile", 0.0) + sum(compiling)  # kept last

    def count(self, detail: str) -> None:
        if time.perf_counter() - self._drawn >= REDRAW_SECONDS:
            self._draw(f"{self._phase}  {detail}")

    def on_start(self, event: Any) -> None:
        self._draw(f"{self._phase}  compiling kernels, on first use only")

    def on_end(self, event: Any) -> None:
        """The line stays, since the next kernel usually follows."""

    def _draw(self, line: str) -> None:
        line = line[: shutil.get_terminal_size().columns - 1]
        if self.is_shown and line != self._line:
            with contextlib.suppress(OSError):
                print(f"\r{line:{len(self._line)}}\r", end="", file=self._stream, flush=True)
            self._line, self._drawn = line, time.perf_counter()
