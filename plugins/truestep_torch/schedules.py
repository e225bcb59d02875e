"""torch's schedulers with every optional argument left out, and the curves that it documents."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch

from truestep import RunSpec

_UPDATES, _LENGTH = 32, 10


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


_DOCUMENTED: dict[str, tuple[dict[str, int], Callable[[int], float]]] = {
    "ConstantLR": ({}, lambda done: 1 / 3 if done < 5 else 1.0),
    "LinearLR": ({}, lambda done: 1 / 3 + 2 / 3 * min(1, done / 5)),
    "PolynomialLR": ({}, lambda done: max(0.0, 1 - done / 5)),
    "StepLR": ({"step_size": 2}, lambda done: 0.1 ** (done // 2)),
    "CosineAnnealingLR": ({"T_max": _LENGTH}, lambda done: _cosine(1, 0, done / _LENGTH)),
    "CosineAnnealingWarmRestarts": ({"T_0": 2}, lambda done: _cosine(1, 0, done % 2 / 2)),
}
"""Each one's required arguments, and its factor after so many updates."""


def build(optimizer: torch.optim.Optimizer, spec: RunSpec) -> Any:
    if kind := spec.variant("scheduler"):
        return getattr(torch.optim.lr_scheduler, kind)(optimizer, **_DOCUMENTED[kind][0])
    return torch.optim.lr_scheduler.LambdaLR(optimizer, spec.rate_factor)


def rate_factors(spec: RunSpec) -> tuple[float, ...]:
    return tuple(map(_DOCUMENTED[spec.variant("scheduler")][1], range(_UPDATES)))
