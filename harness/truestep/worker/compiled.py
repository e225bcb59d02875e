"""Noticing `torch.compile`. A recorder of calls would switch it off, and so judge other code."""

from __future__ import annotations

import sys

from truestep.protocol.messages import Job

_seen: set[tuple[str, str]] = set()
"""Configurations that have compiled in this process. Their later runs may hit a cache."""


def graphs_so_far() -> int:
    dynamo = sys.modules.get("torch._dynamo.bytecode_transformation")
    # It numbers every graph and resumed function that it makes, and no reset starts it anew.
    return next(dynamo._unique_id_counter) if dynamo else 0


def has_compiled(job: Job, graphs_before: int) -> bool:
    if graphs_so_far() > graphs_before + 1:  # looking takes one number
        _seen.add((job.trainer, job.config))
    return (job.trainer, job.config) in _seen
