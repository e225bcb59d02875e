"""How much memory and disk a user's model will take, so that one that cannot fit is refused."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import SetupError
from truestep.results.units import size
from truestep.runs.planning.scope import Scope
from truestep.target import WorkloadInfo

# Bytes to a parameter under AdamW in fp32, from benchmarks/large_models.py.
_REFERENCE_BYTES, _RANK_BYTES, _STATE_BYTES = 40, 36, 20
# A frozen one has no gradient and no state, and is stored once to a trace.
_FROZEN_BYTES, _FROZEN_STATE_BYTES = 8, 4
# To a number that a forward pass makes for one row: two rows in float64, of which half are kept.
_ACTIVATION_BYTES = 8
_PROCESS_BYTES = 500 << 20
# The snapshots and checkpoints that one case holds at once.
_STATES = {"quick": 6, "full": 24}


def memory_needed(scope: Scope, info: WorkloadInfo) -> int:
    """The memory that a model needs on pytest's machine.

    That is the reference's, and the ranks' unless a launcher sends them away.
    """
    ranks = 0 if scope.selection.launcher else max(1, scope.processes(scope.replicas))
    trained = info.parameters - info.frozen
    shared = info.frozen * _FROZEN_BYTES + info.activations * _ACTIVATION_BYTES
    reference, rank = (trained * each + shared for each in (_REFERENCE_BYTES, _RANK_BYTES))
    return max(reference, ranks * rank) + (1 + ranks) * _PROCESS_BYTES  # they take turns


def check_fit(
    title: str, info: WorkloadInfo, scopes: Sequence[Scope], workers: int, free: int, folder: Path
) -> str:
    """Say what the model needs, or raise if that is more than there is."""
    memory = workers * max(memory_needed(scope, info) for scope in scopes)
    state = (info.parameters - info.frozen) * _STATE_BYTES + info.frozen * _FROZEN_STATE_BYTES
    disk = workers * state * _STATES[scopes[0].level]
    has = f"{title} has {info.parameters:,} parameters"
    if info.activations:
        has += f" and {info.activations:,} activations to a row"
    by_hand = "give the model fewer layers" + " or smaller inputs" * bool(info.activations)
    smaller = f"judge {title}:shrunk" if title.startswith("hf:") else by_hand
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
