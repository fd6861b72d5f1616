"""PETSc as a peer. It has no threads, so it gets one MPI rank for each of ours.

The ranks (`petsc_rank`) stay alive with their rows of the matrix. Between turns each sleeps on its
own named pipe, where an MPI call would spin. They time themselves, so the pipes cost them nothing.
"""

import json
import os
import select
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bench import machine

# How often to look whether the ranks have died, and how long they get to leave.
POLL_SECONDS, EXIT_SECONDS = 1.0, 10.0


def launcher() -> str | None:
    """The `mpiexec` beside this Python, or else on the path."""
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def installed() -> bool:
    return find_spec("petsc4py") is not None and launcher() is not None


class Ranks:
    """Resident ranks that hold a CSR or BSR file as an AIJ or BAIJ matrix, and the vector `b`."""

    def __init__(self, matrix: Path, b: np.ndarray, count: int, folder: Path) -> None:
        np.save(folder / "b.npy", b)
        self._x = np.lib.format.open_memmap(folder / "x.npy", "w+", b.dtype, b.shape)
        self._replies = _pipe(folder / "replies")
        self._orders = [_pipe(folder / f"orders{rank}") for rank in range(count)]
        rank = [sys.executable, "-m", "bench.cpu.petsc_rank", str(matrix), str(folder)]
        self._process = subprocess.Popen(
            [str(launcher()), "-n", str(count), *rank],
            env=machine.environment(threads=1),
            stdin=subprocess.DEVNULL,
        )
        self.reply = self._receive()  # they have assembled the matrix

    def run(self, work: str, **settings: Any) -> np.ndarray:
        """Do a step of `petsc_rank`, or solve by the named method. `reply` has the figures."""
        self._x[:] = np.nan
        for pipe in self._orders:
            os.write(pipe, json.dumps({"work": work, **settings}).encode() + b"\n")
        self.reply = self._receive()
        return np.array(self._x)

    def seconds(self) -> float:
        return self.reply["seconds"]

    def close(self) -> None:
        """Close the pipes, which the ranks take as the sign to leave."""
        for pipe in (*self._orders, self._replies):
            os.close(pipe)
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            self._process.wait()

    def _receive(self) -> dict[str, Any]:
        while not select.select([self._replies], [], [], POLL_SECONDS)[0]:
            if (code := self._process.poll()) is not None:
                raise RuntimeError(f"PETSc's ranks ended with code {code}; see their output")
        return json.loads(os.read(self._replies, select.PIPE_BUF))


def _pipe(path: Path) -> int:
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)  # opened both ways, it does not wait for the other end
