"""Timing blocksolve and its peers in turns, so that a slow spell of the machine falls on all.

Everyone's first turn shows how many more will fit. In those, pytest-benchmark times our calls, and
the peers take their turns in its set-up hook, on the same clock.
"""

import contextlib
import gc
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numba.core import event

from bench.accuracy import WrongAnswerError

US = "blocksolve"

# A race has as many turns as fit its time. Three is the fewest whose median drops an outlier.
FEWEST_TURNS, MOST_TURNS = 3, 15
# Calls that make a round this long outlast the machine's hiccups, so two turns do.
SLOW_ROUND_SECONDS, SLOW_TURNS = 4.0, 2
# A call shorter than this would feel cold caches and sleeping threads, so its turn opens with an
# untimed call, and holds several timed ones if they fit.
TURN_SECONDS = 0.03
MOST_CALLS = 5
# By default OpenBLAS's idle threads spin for about 0.1 s, and Intel OpenMP's for 0.2 s.
LONGEST_SPIN_SECONDS = 0.25

_TASKS = Path("/proc/self/task")


@dataclass
class Contestant:
    """One solver's way to do the work. Only `call` is timed."""

    name: str
    call: Callable[[], Any]
    check: Callable[[Any], float]  # takes the call's result; returns its error, or raises
    prepare: Callable[[], Any] = lambda: None  # runs before each call
    counted: bool = True  # whether it can be the fastest peer
    once: bool = False  # whether it has only the first turn
    clock: Callable[[], float] | None = None  # the last call's length, if it is timed elsewhere
    calls_per_turn: int = 1
    warms_up: bool = False  # whether a turn opens with an untimed call
    turn_seconds: float = 0.0  # the first turn's length, waits and checks included
    seconds: list[float] = field(default_factory=list)
    error: float = 0.0

    def take_first_turn(self) -> None:
        """Size the turns by one call. It is a sample too, unless it is short or it compiles."""
        wait_for_idle_threads()
        start = time.monotonic()
        with event.install_recorder("numba:compiler_lock") as compiling:  # loading takes it too
            seconds = self.time_call()
        if compiling.buffer:
            start, seconds = time.monotonic(), self.time_call()
        if seconds < TURN_SECONDS:
            self.calls_per_turn, self.warms_up = min(MOST_CALLS, int(TURN_SECONDS / seconds)), True
            self.seconds += [self.time_call() for _ in range(self.calls_per_turn)]
        else:
            self.seconds.append(seconds)
        wait_for_idle_threads()
        self.turn_seconds = time.monotonic() - start

    def open_turn(self) -> None:
        wait_for_idle_threads()
        if self.warms_up:
            self.prepare()
            self.call()

    def take_turn(self) -> None:
        self.open_turn()
        self.seconds += [self.time_call() for _ in range(self.calls_per_turn)]

    def time_call(self) -> float:
        self.prepare()
        gc.disable()
        try:
            start = time.perf_counter()
            result = self.call()
            seconds = time.perf_counter() - start
        finally:
            gc.enable()
        self.judge(result)
        return self.clock() if self.clock else seconds

    def judge(self, result: Any) -> None:
        try:
            self.error = max(self.error, self.check(result))
        except WrongAnswerError as wrong:
            raise WrongAnswerError(f"{self.name}: {wrong}") from None

    def figures(self) -> dict[str, Any]:
        return {
            "value": statistics.median(self.seconds),
            "samples": self.seconds,
            "error": self.error,
            "counted": self.counted,
        }


def race(benchmark: Any, ours: Contestant, peers: list[Any], seconds: float) -> dict[str, Any]:
    """Run a race of about this length, and return each contestant's figures by name.

    A peer is a `Contestant`, or the stand-in for one in another process.
    """
    for contestant in (*peers, ours):
        if not contestant.seconds:
            contestant.take_first_turn()
    rivals = [peer for peer in peers if not peer.once]
    calls, results = itertools.count(), []

    def setup() -> None:
        if next(calls) % ours.calls_per_turn == 0:
            for peer in rivals:
                peer.take_turn()
            ours.open_turn()
        ours.prepare()

    turns = count_turns(sum(each.turn_seconds for each in (ours, *rivals)), seconds)
    benchmark.pedantic(
        lambda: results.append(ours.call()),
        setup=setup,
        teardown=lambda: ours.judge(results.pop()),
        rounds=(turns - 1) * ours.calls_per_turn,
    )
    ours.seconds += benchmark.stats.stats.data
    figures = {each.name: each.figures() for each in (ours, *peers)}
    benchmark.extra_info.update(figures)
    return figures


def count_turns(round_seconds: float, seconds: float) -> int:
    """How many turns each contestant has, the first included."""
    if round_seconds > SLOW_ROUND_SECONDS:
        return SLOW_TURNS
    return max(FEWEST_TURNS, min(MOST_TURNS, int(seconds / round_seconds)))


def wait_for_idle_threads() -> None:
    """Wait until the last contestant's threads have stopped spinning.

    Telling OpenMP and BLAS not to spin would slow the peers between their own parallel regions.
    """
    if not _TASKS.is_dir():
        return time.sleep(LONGEST_SPIN_SECONDS)
    deadline = time.monotonic() + 20 * LONGEST_SPIN_SECONDS
    while _another_thread_runs():
        if time.monotonic() > deadline:
            raise RuntimeError("idle threads keep spinning: unset OMP_WAIT_POLICY and the like")
        time.sleep(0.001)


def _another_thread_runs() -> bool:
    for task in _TASKS.iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            running = (task / "stat").read_text().rpartition(") ")[2].startswith("R")
            if running and int(task.name) != threading.get_native_id():
                return True
    return False
