"""The stages, their deadlines, and the processes that run them."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]

# Eight minutes, less a margin for starting and for killing.
TOTAL_SECONDS = 470
# The shares leave about a minute spare. A stage may draw on that, and on what others left over, up
# to this multiple of its share: one hang must not take it all.
STRETCH = 3
# The executor compiles each kernel with g++, so a rehearsal only guards against hangs.
REHEARSAL_SECONDS = 900
OUTPUT_CHARACTERS = 6000

# The worker's exit codes, beyond 0 and 1.
MISSING, NO_GPU = 77, 78


class Stage(NamedTuple):
    share: int  # the seconds that it has, whatever the others do
    module: str | None = None  # whose `jobs` the worker runs; none for the device tests
    sanitizer: tuple[str, ...] = ()


FIRST = "card"
# Our own figures come first, and the peers, whose speed we cannot foresee, last.
STAGES = {
    FIRST: Stage(15, "card"),
    "kernels": Stage(60, "tour"),  # also fills Numba's and CuPy's caches for the later stages
    "batches": Stage(20, "batches"),
    "meshes": Stage(25, "meshes"),
    "engine": Stage(15, "engine"),
    "products": Stage(15, "products"),
    "assembly": Stage(10, "assembly"),
    # These two each end with their peer, so that a large matrix is generated once.
    "int8": Stage(40, "quantized"),
    "cg": Stage(25, "krylov"),
    "tests": Stage(70),
    # CuPy raises for a failed API call, and makes some that fail on purpose.
    "memcheck": Stage(25, "tour", ("--tool", "memcheck", "--report-api-errors", "no")),
    "racecheck": Stage(25, "tour", ("--tool", "racecheck")),
    "cusolver": Stage(12, "peers.cusolver"),
    "cusparse": Stage(12, "peers.cusparse"),
    "cpu": Stage(25, "peers.cpu"),
    "cudss": Stage(10, "peers.cudss"),
    "mujoco-warp": Stage(15, "peers.warp"),
    "csrlsvchol": Stage(20, "peers.csrlsvchol"),
}
DEVICE_TESTS = "-m", "gpu"
REHEARSAL_TESTS = "tests/backends/cuda/runtime/test_device.py", "-k", "executor"


def deadline(name: str, later: list[str], elapsed: float) -> float:
    """How long a stage may run, and still leave each later one its share."""
    spare = TOTAL_SECONDS - elapsed - sum(STAGES[other].share for other in later)
    return max(0.0, min(spare, STRETCH * STAGES[name].share))


def run_stage(name: str, seconds: float, rehearse: bool) -> tuple[dict[str, Any], list[Any]]:
    """How a stage ended, and the results that it gave before that."""
    stage, start = STAGES[name], time.monotonic()
    sanitizer = _find_sanitizer()
    if stage.sanitizer and sanitizer is None:
        return {"status": "missing", "output": "compute-sanitizer is not installed"}, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.jsonl")
        path.touch()
        if stage.module is None:
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=20"]
            command += ["-p", "no:cacheprovider", *(REHEARSAL_TESTS if rehearse else DEVICE_TESTS)]
        else:
            command = [sys.executable, "-m", "bench.gpu.worker", stage.module, str(path)]
            command += ["--rehearse"] * rehearse
        if stage.sanitizer:
            command = [str(sanitizer), *stage.sanitizer, "--error-exitcode", "1", *command]
        code, output = run_process(command, REHEARSAL_SECONDS if rehearse else seconds)
        # A line that was cut short by a kill has no newline, and is dropped.
        results = [json.loads(line) for line in path.read_text().split("\n")[:-1]]

    status = {0: "ok", None: "timed out", MISSING: "missing", NO_GPU: "no GPU"}.get(code, "failed")
    if stage.module is None and status == "ok" and not re.search(r"\d+ passed", output):
        status = "failed"  # every test was skipped
    outcome: dict[str, Any] = {"status": status, "exit_code": code, "output": _ends(output)}
    if not rehearse:
        outcome["wall_seconds"] = round(time.monotonic() - start, 1)
    return outcome, [] if stage.sanitizer else results


def run_process(command: list[str], seconds: float) -> tuple[int | None, str]:
    """The exit code, or None if the process and its children had to be killed; and the output."""
    # Under CI a test fails for want of an optional package, which this machine need not have.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        code = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(seconds)
        finally:
            if code is None:
                _kill(process)
        log.seek(0)
        return code, log.read().decode(errors="replace").strip()


def _kill(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
        process.wait(2)


def _find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _ends(output: str) -> str:
    """The start, where the first fault is, and the end, where the summary is."""
    if len(output) <= 2 * OUTPUT_CHARACTERS:
        return output
    return f"{output[:OUTPUT_CHARACTERS]}\n[...]\n{output[-OUTPUT_CHARACTERS:]}"
