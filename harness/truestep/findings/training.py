"""What a job trains, as data for the verdict's lines and the report's pictures."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightKind:
    """The weights that have one name but for their layer's number, counted in elements."""

    name: str
    decayed: int = 0
    undecayed: int = 0
    frozen: int = 0


@dataclass(frozen=True)
class RateCurve:
    title: str
    unit: str
    """What the places count: updates, or steps of a schedule whose pace is not known."""
    points: tuple[tuple[float, float], ...]
    """Places, each with the highest rate of any group."""
    planned: int = 0
    """The least number of updates that the script's loops make, if they tell."""


@dataclass(frozen=True)
class Training:
    lines: tuple[str, ...] = ()
    weights: tuple[WeightKind, ...] = ()
    rates: tuple[RateCurve, ...] = ()
