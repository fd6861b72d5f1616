"""One stage's process: `python -m bench.gpu.worker MODULE RESULTS [--rehearse]`.

The module's `jobs(sizes)` yields functions. Each returns a result, which is at once appended to
the file as a line of JSON, so that a later hang cannot lose it.
"""

import contextlib
import importlib
import json
import sys
import traceback
from pathlib import Path

import blocksolve as bs
from bench.gpu.stages import MISSING, NO_GPU
from bench.gpu.workloads import FULL, TINY, Sizes

OPTIONAL_PACKAGES = "nvmath", "mujoco", "mujoco_warp", "warp"


def work(module: str, results: Path, sizes: Sizes) -> int:
    """Run every job, whether or not those before it failed, and return the exit code."""
    try:
        bs.CSR([[1.0]]).to("cuda")
        jobs = importlib.import_module(f"bench.gpu.{module}").jobs
    except bs.DeviceError as error:
        print(" ".join(str(error).split()))
        return NO_GPU
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        print(f"{error.name} is not installed")
        return MISSING
    import cupy

    failed = False
    with cupy.cuda.Stream():  # the default stream cannot be captured
        for job in jobs(sizes):
            try:
                result = job()
            except Exception:
                traceback.print_exc()
                failed = True
                continue
            if result is not None:
                with results.open("a") as file:
                    print(json.dumps(result), file=file)
    return int(failed)


def main(module: str, results: str, *flags: str) -> int:
    with contextlib.ExitStack() as stack:
        if rehearse := "--rehearse" in flags:
            from bench.gpu.rehearsal import imitated_gpu

            stack.enter_context(imitated_gpu())
        return work(module, Path(results), TINY if rehearse else FULL)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
