"""What a report says about the machine and the software that produced it."""

import contextlib
import os
import platform
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

# Libraries read these as they load. CHOLMOD's loops name their own team size, which only
# OMP_THREAD_LIMIT overrides.
THREAD_VARIABLES = (
    "BLOCKSOLVE_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def environment(threads: int) -> dict[str, str]:
    """The variables for a new process that has this many threads, and imports this checkout."""
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    settings = dict.fromkeys(THREAD_VARIABLES, str(threads))
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def describe(*packages: str) -> dict[str, Any]:
    """The processor, the system, and the versions of our dependencies and these packages."""
    versions = {"python": platform.python_version()}
    for name in ("numpy", "scipy", "numba", "pymetis", *packages):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def foreign_seconds() -> float:
    """A clock of the processor time that is not this process's or its offspring's. Linux only."""
    with contextlib.suppress(OSError):
        user, nice, system, _, _, _, _, stolen = Path("/proc/stat").read_text().split()[1:9]
        ticks = sum(map(int, (user, nice, system, stolen)))
        return (ticks - _family_ticks()) / os.sysconf("SC_CLK_TCK")
    return 0.0


def _family_ticks() -> int:
    """The time of this process and its descendants, whether they have ended or still run."""
    children, ticks = defaultdict(list), {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            fields = (path / "stat").read_text().rpartition(") ")[2].split()
            children[int(fields[1])].append(int(path.name))
            ticks[int(path.name)] = sum(map(int, fields[11:15]))

    def total(pid: int) -> int:
        return ticks[pid] + sum(map(total, children[pid]))

    return total(os.getpid())


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
