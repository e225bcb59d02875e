"""The curves that DeepSpeed documents for its own schedulers, for the CPU to follow."""

from __future__ import annotations

import math
from typing import Any, Mapping

from truestep import RunSpec

_UPDATES = 32
PEAKS = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "LRRangeTest": "lr_range_test_min_lr",
}
"""The key that gives a scheduler's rate, in place of the optimizer's."""
_RATES = {*PEAKS.values(), "warmup_min_lr", "cycle_min_lr"}
LENGTHS = {
    "warmup_num_steps": 2,
    "total_num_steps": 12,
    "lr_range_test_step_size": 2,
    "cycle_first_step_size": 2,
    "cycle_second_step_size": 3,
    "decay_step_size": 2,
}
"""Short enough for a case to get through every phase."""
_DEFAULTS = {
    "warmup_max_lr": 1e-3,
    "warmup_num_steps": 1000,
    "lr_range_test_step_size": 2000,
    "cycle_first_step_size": 2000,
}
"""As documented. The others stand where the curves read them."""


def example(kind: str, rate: float) -> dict[str, float]:
    if kind == "OneCycle":
        return {"cycle_min_lr": rate / 4, "decay_lr_rate": 0.5, "decay_step_size": 2}
    return {"warmup_min_lr": rate / 4} if kind.startswith("Warmup") else {}


def required(kind: str, spec: RunSpec) -> dict[str, float]:
    """No more than a scheduler must be told."""
    if kind == "OneCycle":
        return {"cycle_min_lr": spec.rate / 4, "cycle_max_lr": spec.rate}
    # After the default warm-up, no case would get to the cosine.
    warmup = {"warmup_num_steps": spec.warmup_steps} if kind == "WarmupCosineLR" else {}
    has_end = kind in ("WarmupDecayLR", "WarmupCosineLR")
    return {**warmup, "total_num_steps": spec.total_steps} if has_end else {}


def fit(kind: str, params: dict[str, Any], spec: RunSpec) -> None:
    """Give a scheduler the spec's lengths and rates."""
    if kind.startswith("Warmup"):
        params["warmup_num_steps"] = spec.warmup_steps
        params.update({} if kind == "WarmupLR" else {"total_num_steps": spec.total_steps})
    else:
        needed = "cycle_first_step_size" if kind == "OneCycle" else "lr_range_test_step_size"
        params.update({key: n for key, n in LENGTHS.items() if params.get(key) or key == needed})
    params.update({PEAKS[kind]: spec.rate} if kind in PEAKS else {})


def for_groups(params: Mapping[str, Any], shares: list[float]) -> dict[str, Any]:
    """With each rate as a list, so that every parameter group keeps its share of it."""
    is_one = shares == [1]
    return {
        key: [value * share for share in shares] if key in _RATES and not is_one else value
        for key, value in params.items()
    }


def rate_factors(scheduler: Mapping[str, Any]) -> tuple[float, ...]:
    kind, params, updates = scheduler["type"], {**_DEFAULTS, **scheduler["params"]}, range(_UPDATES)
    if kind == "OneCycle":
        return tuple(_in_a_cycle(params, done)[0] for done in updates)
    if kind == "LRRangeTest":
        turns = (done / params["lr_range_test_step_size"] for done in updates)
        stepped = map(math.floor, turns) if params.get("lr_range_test_staircase") else turns
        return tuple(1 + params.get("lr_range_test_step_rate", 1.0) * turn for turn in stepped)
    # DeepSpeed steps its scheduler after each update, so the first update is at index -1.
    return tuple(_factor(kind, params, done - 1) for done in updates)


def betas(scheduler: Mapping[str, Any]) -> tuple[tuple[float, float], ...] | None:
    params = {**_DEFAULTS, **scheduler["params"]}
    if scheduler["type"] != "OneCycle" or not params.get("cycle_momentum", True):
        return None
    return tuple((_in_a_cycle(params, done)[1], 0.99) for done in range(_UPDATES))


def _in_a_cycle(params: Mapping[str, Any], done: int) -> tuple[float, float]:
    """The rate's factor and the momentum, which falls as the rate rises."""
    up = params["cycle_first_step_size"]
    down, start = (
        params.get("cycle_second_step_size") or up,
        params["cycle_min_lr"] / params["cycle_max_lr"],
    )
    least, most = params.get("cycle_min_mom", 0.8), params.get("cycle_max_mom", 0.9)
    if done <= up + down:
        height = done / up if done <= up else 1 - (done - up) / down
        # DeepSpeed gives the very first update the least momentum.
        return start + (1 - start) * height, most - (most - least) * height if done else least
    turns = (done - up - down) / (params.get("decay_step_size") or math.inf)
    decays = (1 + params.get(key, 0.0) * turns for key in ("decay_lr_rate", "decay_mom_rate"))
    return start / next(decays), most * next(decays)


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
