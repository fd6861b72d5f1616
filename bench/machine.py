"""What a report says about the machine and the software that produced it."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any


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
    """A clock of the processor time that is not this process's or its children's. Linux only."""
    with contextlib.suppress(OSError):
        user, nice, system, _, _, _, _, stolen = Path("/proc/stat").read_text().split()[1:9]
        ticks = sum(map(int, (user, nice, system, stolen)))
        return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
    return 0.0


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
