"""How much this machine can carry: its memory, and the number for `-n auto`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import psutil

from truestep.runs.planning.footprint import memory_needed
from truestep.runs.planning.scope import Scope
from truestep.worker.host import limits

# A process with torch and transformers loaded; a device's runtime adds to that.
_PROCESS_BYTES, _DEVICE_PROCESS_BYTES = 700 << 20, 2 << 30
_MOST_ALLOCATIONS = 4


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, limits.memory_left()))


def held_by_workers() -> int:
    """Memory that this run's own processes hold now, and that its estimate counts again."""
    with contextlib.suppress(psutil.Error):
        return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    return 0


def auto_workers(scopes: Sequence[Scope], cores: int, memory: int) -> int:
    """The most xdist workers that can all be busy, and all fit in memory."""
    busy: dict[str, int] = {}
    for scope in scopes:
        pool, name = scope.selection.pool, scope.selection.name
        if pool:
            at_once = len(pool.ids) // scope.devices(scope.replicas)
            busy[f"pool {pool.kind}"] = max(busy.get(f"pool {pool.kind}", 0), at_once)
        else:
            busy[name] = _MOST_ALLOCATIONS if scope.selection.launcher else cores
    return max(1, min(cores, sum(busy.values()), memory // max(map(_memory_needed, scopes))))


def _memory_needed(scope: Scope) -> int:
    """The memory for the reference, the ranks, and torchrun beside them."""
    selection = scope.selection
    if selection.launcher and not selection.pool:
        return _PROCESS_BYTES
    ranks = scope.ranks if scope.config.distributed else 1
    each = _DEVICE_PROCESS_BYTES if selection.pool else _PROCESS_BYTES
    models = [memory_needed(scope, scope.workloads[name]) for name in scope.chosen_workloads]
    idle = ranks * each + (1 + scope.config.distributed) * _PROCESS_BYTES
    return max([idle, *models])
