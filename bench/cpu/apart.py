"""Peers in processes of their own, so that a crash or a wrong answer costs only that one figure.

A peer takes each whole turn there, checks included, so it is timed just as we are here.
"""

import contextlib
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import scipy.sparse as sp

from bench.accuracy import WrongAnswerError
from bench.cpu.race import Contestant, wait_for_idle_threads
from bench.cpu.solvers import Solver

# How long a call may take before it counts as hung, and how long a process gets to leave.
CALL_SECONDS, EXIT_SECONDS = 300.0, 5.0

Figures = dict[str, Any]
Entry = Callable[[Solver, sp.csr_array], Contestant]

_present: list[tuple[Solver, Contestant]] = []  # in a peer's process, who is racing


class Process:
    """It starts at the first call, and again after a crash."""

    def __init__(self, method: str = "spawn") -> None:
        self._context: Any = multiprocessing.get_context(method)
        self._process: Any = None

    def call(self, function: Callable[..., Figures], *arguments: Any) -> Figures:
        """The function's figures, or figures with no value that say how it `failed`."""
        wait_for_idle_threads()
        if self._process is None:
            self._pipe, theirs = self._context.Pipe()
            self._process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(CALL_SECONDS):
                return self._pipe.recv()
        except (EOFError, OSError):
            return _failure("crashed", f"exit code {self.close()}")
        self.close()
        return _failure("hung", f"no answer in {CALL_SECONDS:g} s")

    def close(self) -> int | None:
        """End the process, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(EXIT_SECONDS)
        process.kill()
        process.join()
        return process.exitcode


class Peer:
    """Races for the contestant that `entry` makes in the process, until that fails."""

    once = False

    def __init__(self, process: Process, kind: type[Solver], entry: Entry, matrix: Path) -> None:
        self._process, self._job, self.name = process, (kind, entry, matrix), kind.name
        self.seconds: list[float] = []

    def take_first_turn(self) -> None:
        self._figures = first_good_way(self._process.call, _enter, *self._job)
        self.turn_seconds = self._figures.pop("turn_seconds", 0.0)

    def take_turn(self) -> None:
        if "failed" not in self._figures:
            self._figures |= self._process.call(_take_turn)

    def figures(self) -> Figures:
        return self._figures


def first_good_way(call: Callable, job: Callable, kind: type[Solver], *arguments: Any) -> Figures:
    """The figures of `job(kind, way, *arguments)` in the first of a solver's ways that works."""
    for way in kind.ways:
        if "failed" not in (figures := call(job, kind, way, *arguments)):
            break
    return figures | {"way": way}


def _serve(pipe: Any) -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                figures = function(*arguments)
            except WrongAnswerError as error:
                figures = _failure("wrong answer", str(error))
            except Exception as error:
                figures = _failure("error", f"{type(error).__name__}: {error}")
            wait_for_idle_threads()
            pipe.send(figures)


def _enter(kind: type[Solver], way: str, entry: Entry, matrix: Path) -> Figures:
    if _present:
        _present.pop()[0].release()
    A = sp.load_npz(matrix)
    solver = kind(A, way=way)
    _present.append((solver, contestant := entry(solver, A)))
    solver.factor()  # this also loads its library
    contestant.take_first_turn()
    return contestant.figures() | {"turn_seconds": contestant.turn_seconds}


def _take_turn() -> Figures:
    ((_, contestant),) = _present
    contestant.take_turn()
    return contestant.figures()


def _failure(how: str, reason: str) -> Figures:
    return {"value": None, "counted": False, "failed": how, "reason": reason}
