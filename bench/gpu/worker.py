"""One process of a stage: `python -m bench.gpu.worker ORDERS.json`.

A module's `jobs(sizes)` yields functions, each of which checks something and may return a result.
The worker takes its share of those, or of the device tests, that are not done. It writes a line of
JSON with each one's name as it begins, and another as it ends.
"""

import collections
import contextlib
import importlib
import json
import resource
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import blocksolve as bs
from bench.gpu.stages import MISSING, NO_GPU
from bench.gpu.workloads import FULL, TINY

OPTIONAL_PACKAGES = "nvmath", "mujoco", "mujoco_warp", "warp", "torch", "jax"
UNTIMED = "card", "work", "solver", "error"
DEVICE_TESTS = "-m", "gpu"
REHEARSAL_TESTS = "tests/backends/cuda/runtime/test_device.py", "-k", "executor"


class Orders(NamedTuple):
    module: str | None
    share: tuple[int, int]  # its number, and how many there are
    done: list[str]
    most_tests: int | None
    rehearse: bool
    lines: str

    def takes(self, place: int, job: str) -> bool:
        return place % self.share[1] == self.share[0] and job not in self.done

    def write(self, job: str, **outcome: Any) -> None:
        with open(self.lines, "a") as file:
            print(json.dumps({"job": job, **outcome}), file=file)


def run_jobs(orders: Orders) -> int:
    try:
        bs.CSR([[1.0]]).to("cuda")
        jobs = importlib.import_module(f"bench.gpu.{orders.module}").jobs
    except bs.DeviceError as error:
        print(" ".join(str(error).split()))
        return NO_GPU
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        print(f"{error.name} is not installed")
        return MISSING
    import cupy

    with cupy.cuda.Stream():  # the default stream cannot be captured
        for place, job in enumerate(jobs(TINY if orders.rehearse else FULL)):
            if orders.takes(place, name := f"{place} {getattr(job, 'func', job).__name__}"):
                orders.write(name)
                try:
                    result = job()
                    if result and orders.rehearse:  # its times mean nothing
                        result = {key: result[key] for key in UNTIMED if key in result}
                    orders.write(name, status="ok", result=result)
                except Exception:
                    orders.write(name, status="failed", output=traceback.format_exc())
                    return 1  # a CUDA error is for good, so a new process does the rest
    return 0


class _Tests:
    """A pytest plugin. Every test function has its first case run before any has its second."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._outcome = orders, {}

    def pytest_collection_finish(self, session: Any) -> None:
        cases: collections.Counter[str] = collections.Counter()
        ranks, functions = {}, collections.defaultdict(dict)
        for item in session.items:
            cases[function := item.nodeid.partition("[")[0]] += 1
            in_file = functions[item.path]
            ranks[item] = cases[function], in_file.setdefault(function, len(in_file))
        ordered = enumerate(sorted(ranks, key=ranks.__getitem__)[: self._orders.most_tests])
        session.items[:] = [item for k, item in ordered if self._orders.takes(k, item.nodeid)]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = {"status": "ok"}
        self._orders.write(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed and self._outcome["status"] != "failed":
            self._outcome = {"status": report.outcome, "output": report.longreprtext}

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._orders.write(nodeid, **self._outcome)


def run_tests(orders: Orders) -> int:
    import pytest

    chosen = REHEARSAL_TESTS if orders.rehearse else DEVICE_TESTS
    options = "-qx", "--tb=short", "-p", "no:cacheprovider"
    code = pytest.main([*options, *chosen], [_Tests(orders)])
    return 0 if code == pytest.ExitCode.NO_TESTS_COLLECTED else code  # none may be left for it


def main(path: str) -> int:
    orders = Orders(**json.loads(Path(path).read_text()))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # one that hangs is aborted
    if orders.module is None:
        return run_tests(orders)
    with contextlib.ExitStack() as stack:
        if orders.rehearse:
            from bench.gpu.rehearsal import imitated_gpu

            stack.enter_context(imitated_gpu())
        return run_jobs(orders)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
