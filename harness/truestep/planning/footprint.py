"""How much memory and disk a user's model will take, so that one that cannot fit is refused."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import SetupError
from truestep.planning.scope import Scope
from truestep.planning.units import size

# Bytes to a parameter under AdamW in fp32, from benchmarks/large_models.py.
_REFERENCE_BYTES, _RANK_BYTES, _STATE_BYTES = 40, 36, 20
_PROCESS_BYTES = 500 << 20
# The snapshots and checkpoints that one case holds at once.
_STATES = {"quick": 6, "full": 24}


def memory_needed(scope: Scope, parameters: int) -> int:
    """On pytest's machine: the reference, and the ranks unless a launcher sends them away."""
    ranks = 0 if scope.selection.launcher else max(1, scope.processes(scope.replicas))
    busiest = max(_REFERENCE_BYTES, ranks * _RANK_BYTES)  # they take turns
    return parameters * busiest + (1 + ranks) * _PROCESS_BYTES


def check_fit(
    title: str, parameters: int, scopes: Sequence[Scope], workers: int, free: int, folder: Path
) -> str:
    """Say what the model needs, or raise if that is more than there is."""
    memory = workers * max(memory_needed(scope, parameters) for scope in scopes)
    disk = workers * parameters * _STATE_BYTES * _STATES[scopes[0].level]
    has = f"{title} has {parameters:,} parameters"
    smaller = f"judge {title}:shrunk" if title.startswith("hf:") else "give the model fewer layers"
    fewer = "lower -n or " if workers > 1 else ""
    if memory > free:
        raise SetupError(
            f"{has} and needs about {size(memory)} of memory, but {size(free)} are "
            f"free; {fewer}{smaller}"
        )
    if disk > (room := shutil.disk_usage(folder).free):
        raise SetupError(
            f"{has} and needs about {size(disk)} of disk, but {size(room)} are free "
            f"in {folder}; give another --truestep-workdir, or {smaller}"
        )
    return f"{has}; it needs about {size(memory)} of memory and {size(disk)} of disk"
