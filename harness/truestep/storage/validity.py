"""The speed of a stack that trains wrongly means nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def mark_invalid(cases: Sequence[Mapping[str, Any]]) -> None:
    """Mark, in place, the throughput of each configuration that has a failed case."""
    failed = {(c["target"], c["config"]): c["id"] for c in cases[::-1] if c["outcome"] == "failed"}
    for case in cases:
        throughput, culprit = case.get("throughput"), failed.get((case["target"], case["config"]))
        if throughput and culprit and throughput.get("valid", True):
            throughput.update(valid=False, invalid_because=f"{culprit} failed")
