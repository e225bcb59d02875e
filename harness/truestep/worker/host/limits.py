"""The cores and the memory that this process may use, within its job's limits."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from typing import Iterator

from truestep.worker.host.machine import usable_cores

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may use. Slurm need not confine a job to those that it gave."""
    counts = [usable_cores(), *_from_slurm("SLURM_CPUS_ON_NODE")]
    for group in _groups("cpu"):
        for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
            with contextlib.suppress(OSError, ValueError):
                words = [word for name in names for word in (group / name).read_text().split()]
                quota, period = map(int, words)
                counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def threads_for_a_rank(ranks_in_task: int, ranks_on_node: int) -> int:
    if own := _from_slurm("SLURM_CPUS_PER_TASK"):
        return max(1, min(cores(), *own) // ranks_in_task)
    return max(1, cores() // ranks_on_node)


def memory_left() -> float:
    """The bytes left under the tightest cgroup. Cached files do not count, since they give way."""
    left = [math.inf]
    for group in _groups("memory"):
        for limit, taken in ("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"):
            with contextlib.suppress(OSError, ValueError):
                left.append(max(0, int((group / limit).read_text()) - _statistic(group, taken)))
    return min(left)


def _statistic(group: Path, name: str) -> int:
    with contextlib.suppress(OSError, ValueError, KeyError):
        return int(dict(map(str.split, (group / "memory.stat").read_text().splitlines()))[name])
    return 0


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in either version. Slurm limits one in between."""
    yield _CGROUPS  # a container may show only its own
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _from_slurm(variable: str) -> list[int]:
    text = os.environ.get(variable, "")
    return [int(text)] if text.isdecimal() and int(text) else []
