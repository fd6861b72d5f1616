"""Runs a stage's workers, hands on what they write, and replaces one that fails or hangs."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bench.gpu.stages import MISSING, NO_GPU, Stage

ROOT = Path(__file__).parents[2]
POLL_SECONDS, OUTPUT_CHARACTERS = 0.1, 30_000

Jobs = dict[str, dict[str, Any]]  # by name: a `status`, and an `output` or a `result`


class Settings(NamedTuple):
    processes: int
    deadline: float  # on the monotonic clock
    patience: float  # the seconds after which a worker that has written nothing has hung
    rehearse: bool


def run_stage(stage: Stage, jobs: Jobs, settings: Settings, save: Callable[[], None]) -> Jobs:
    """Add those that `jobs` lacks, and `save` as they arrive.

    Return how each worker ended. It is "pending" if the time ran out first.
    """
    if stage.tool and _find(stage.tool[0]) is None:
        return {"0": {"status": "missing", "output": f"{stage.tool[0]} is not installed"}}
    count, ends = 1 if stage.is_timed else settings.processes, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(share: int) -> _Worker:
            worker = _Worker(stage, (share, count), jobs, settings, Path(folder, str(share)))
            stack.callback(worker.kill)
            return worker

        running = {share: start(share) for share in range(count)}
        while running:
            time.sleep(POLL_SECONDS)
            for share, worker in list(running.items()):
                known, end = len(jobs), worker.poll()
                if len(jobs) > known:
                    save()
                if end is not None and end["status"] == "restart":
                    running[share] = start(share)
                elif end is not None:
                    ends[str(share)] = end
                    del running[share]
    return ends


class _Worker:
    """One process. See `worker.py` for its orders and its lines."""

    def __init__(
        self, stage: Stage, share: tuple[int, int], jobs: Jobs, settings: Settings, path: Path
    ) -> None:
        self._jobs, self._settings, self._heard = jobs, settings, time.monotonic()
        self._lines, self._log = path.with_suffix(".jsonl"), path.with_suffix(".log")
        self._lines.write_text("")
        self._read, self._begun, self._last = 0, None, {}
        orders = {"module": stage.module, "share": share, "done": list(jobs)}
        orders |= {"most_tests": stage.most_tests, "rehearse": settings.rehearse}
        path.write_text(json.dumps(orders | {"lines": str(self._lines)}))
        tool = [str(_find(stage.tool[0])), *stage.tool[1:]] if stage.tool else []
        # Under CI a test fails for want of an optional package, which this machine need not have.
        environment = {name: value for name, value in os.environ.items() if name != "CI"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*tool, sys.executable, "-u", "-X", "faulthandler", "-m", "bench.gpu.worker", path],
                cwd=ROOT,
                env=environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def poll(self) -> dict[str, Any] | None:
        """How it has ended, if it has."""
        code, now = self._process.poll(), time.monotonic()
        self._take_lines()
        if code is None and now > self._settings.deadline:
            self.kill()
            return {"status": "pending", "output": ""}
        if code is None and now - self._heard <= self._settings.patience:
            return None
        self.kill()
        status = {0: "ok", None: "timed out", MISSING: "missing", NO_GPU: "no GPU"}.get(code)
        end = {"status": status or "failed", "output": _ends(self._log.read_text(errors="replace"))}
        if self._begun is not None:  # it hung or crashed in this job
            self._jobs[self._begun] = end | {"status": "timed out" if code is None else "failed"}
        elif self._last.get("status") == "failed":  # a tool's findings are in the log
            self._last["output"] = f"{end['output']}\n{self._last['output']}"
        else:
            return end
        return {"status": "restart"}

    def kill(self) -> None:
        """An abort comes first, since it makes Python print where each thread is."""
        for order in signal.SIGABRT, signal.SIGKILL:
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, order)
                    self._process.wait(2)  # it may be stuck in the driver

    def _take_lines(self) -> None:
        lines = self._lines.read_text().split("\n")[self._read : -1]  # the last is not whole
        for line in map(json.loads, lines):
            name, self._heard = line.pop("job"), time.monotonic()
            self._begun = None if line else name
            if line:
                self._jobs[name] = self._last = line
        self._read += len(lines)


def _find(tool: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    return shutil.which(tool) or shutil.which(tool, path=toolkit)


def _ends(output: str) -> str:
    """The start, where the first fault is, and the end, where the summary is."""
    if len(output) <= 2 * OUTPUT_CHARACTERS:
        return output.strip()
    return f"{output[:OUTPUT_CHARACTERS]}\n[...]\n{output[-OUTPUT_CHARACTERS:]}"
