"""Measures the host's memory, within the limit of a container or a Slurm job."""

from contextlib import suppress
from pathlib import Path

import psutil

PROC_CGROUP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


def total_memory() -> int:
    """Return the bytes that this process and the others in its cgroup may use together."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # the group sets no limit
            limits.append(int(file.read_text()))
    return min(limits)


def free_memory() -> int:
    """Return the bytes that this process can still allocate."""
    return min(psutil.virtual_memory().available, max(0, total_memory() - psutil.Process().memory_info().rss))


def _limit_files() -> list[Path]:
    """List the limits of this process's groups and of all their parents, for both versions of cgroups."""
    if not PROC_CGROUP.exists():
        return []
    files = []
    for line in PROC_CGROUP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                files.append(GROUPS / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(GROUPS / "memory" / folder / "memory.limit_in_bytes")
    return files
