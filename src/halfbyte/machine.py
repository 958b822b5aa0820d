"""How many cores and how much memory this process may use, a container's limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the cgroup's quota.

    A core's second hardware thread shares its vector units and its path to memory.
    """
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(number.isdigit() for number in quota):
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping or being killed. Cached files count as free."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if not (limit.isdigit() and used.isdigit()):
            continue
        stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        cached = sum(
            int(stat.get(f"total_{kind}", stat.get(kind, 0)))
            for kind in ("active_file", "inactive_file")
        )
        free = min(free, max(0, int(limit) - int(used) + cached))
    return free


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, of either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            for path in (Path(group), *Path(group).parents):
                yield mount / path.relative_to("/")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
