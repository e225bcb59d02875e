"""The curves that DeepSpeed documents for its own schedulers, for the CPU to follow."""

from __future__ import annotations

import math
from typing import Any, Mapping

_UPDATES = 32


def rate_factors(scheduler: Mapping[str, Any]) -> tuple[float, ...]:
    """DeepSpeed steps its scheduler after each update, so the first update is at index -1."""
    return tuple(_factor(scheduler["type"], scheduler["params"], n - 1) for n in range(_UPDATES))


def _factor(kind: str, params: Mapping[str, Any], index: int) -> float:
    warmup = params["warmup_num_steps"]
    if kind == "WarmupCosineLR":
        start = params.get("warmup_min_ratio", 0.0)
    else:
        start = params.get("warmup_min_lr", 0.0) / params["warmup_max_lr"]
    if index < 0:
        return 0.0 if kind == "WarmupCosineLR" else float(start)
    if index < warmup:
        is_linear = params.get("warmup_type") == "linear"
        risen = index / warmup if is_linear else math.log(index + 1) / math.log(warmup)
        return float(start + (1 - start) * risen)
    if kind == "WarmupLR":
        return 1.0
    length = params["total_num_steps"] - warmup
    if kind == "WarmupDecayLR":
        return float(start + (1 - start) * max(0.0, 1 - (index - warmup) / length))
    end = params.get("cos_min_ratio", 1e-4)
    cosine = (1 + math.cos(math.pi * min(1.0, (index - warmup + 1) / length))) / 2
    return float(end + (1 - end) * cosine)
