"""The limits of a Linux container or a batch job: its control groups, of version 1 or 2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
NO_LIMIT = 2**62  # version 1 writes a number beyond this where version 2 writes "max"

# The files of a group's limit and usage, and the prefix of the counters that include its children.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def memory_rooms() -> Iterator[int]:
    """The bytes that each limit leaves. Cached files count as free: the system drops them first."""
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, KeyError, ValueError):
                if (limit := int((group / limit_file).read_text())) < NO_LIMIT:
                    counters = read_counters(group / "memory.stat")
                    cached = counters[f"{prefix}active_file"] + counters[f"{prefix}inactive_file"]
                    yield limit - int((group / usage_file).read_text()) + cached


def core_quotas() -> Iterator[int]:
    """The cores that each quota of processor time keeps busy."""
    for group in _groups("cpu"):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):
                words = [word for name in names for word in (group / name).read_text().split()]
                quota, period = map(int, words)
                if quota > 0:
                    yield math.ceil(quota / period)


def read_counters(path: Path) -> dict[str, int]:
    """The lines of a system file that have a name and then a number."""
    lines = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {line[0]: int(line[1]) for line in lines if len(line) > 1 and line[1].isdecimal()}


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits bind it too.

    A container may see its own group as the root, under a name from outside. The folders below the
    root are then missing.
    """
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, group = MOUNT / controller if controllers else MOUNT, Path(name.lstrip("/"))
                yield from (root / folder for folder in (group, *group.parents))
