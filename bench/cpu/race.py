"""Timing blocksolve and its peers in turns, so that a slow spell of the machine falls on all.

pytest-benchmark times our calls. The peers take their turns in its set-up hook, on the same clock.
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

from bench.accuracy import WrongAnswerError

US = "blocksolve"

# A race has as many turns as fit its time. Three is the fewest whose median drops an outlier.
RACE_SECONDS = 1.5
FEWEST_TURNS, MOST_TURNS = 3, 15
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
    estimate: float = 0.0  # the length of a call, if one has been made
    seconds: list[float] = field(default_factory=list)
    error: float = 0.0

    @property
    def calls_per_turn(self) -> int:
        return max(1, min(MOST_CALLS, int(TURN_SECONDS / self.estimate)))

    def open_turn(self) -> None:
        wait_for_idle_threads()
        if self.estimate < TURN_SECONDS:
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
        return seconds

    def judge(self, result: Any) -> None:
        try:
            self.error = max(self.error, self.check(result))
        except WrongAnswerError as wrong:
            raise WrongAnswerError(f"{self.name}: {wrong}") from None


def race(benchmark: Any, ours: Contestant, peers: list[Contestant]) -> dict[str, Any]:
    """Run the race, and return each contestant's figures by name."""
    everyone = [ours, *peers]
    for contestant in everyone:
        if not contestant.estimate:
            contestant.estimate = contestant.time_call()
    quickest = min(each.estimate for each in everyone)
    for contestant in everyone:
        if contestant.estimate > TURN_SECONDS > quickest:  # it may have been compiling
            contestant.estimate = contestant.time_call()
    turns = int(RACE_SECONDS / sum(max(each.estimate, TURN_SECONDS) for each in everyone))
    turns = max(FEWEST_TURNS, min(MOST_TURNS, turns))
    calls, results = itertools.count(), []

    def setup() -> None:
        if next(calls) % ours.calls_per_turn == 0:
            for peer in peers:
                peer.take_turn()
            ours.open_turn()
        ours.prepare()

    benchmark.pedantic(
        lambda: results.append(ours.call()),
        setup=setup,
        teardown=lambda: ours.judge(results.pop()),
        rounds=turns * ours.calls_per_turn,
    )
    ours.seconds = list(benchmark.stats.stats.data)
    figures = {
        each.name: {
            "value": statistics.median(each.seconds),
            "samples": each.seconds,
            "error": each.error,
            "counted": each.counted,
        }
        for each in everyone
    }
    benchmark.extra_info.update(figures)
    return figures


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
