"""What the recorder notes of a script's settings, with each call of an optimizer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

DEAD_RATE = 1e-4
"""A rate below this share of its peak trains nothing any more."""


@dataclass(frozen=True)
class Tick:
    """A call of a schedule's `step`."""

    line: str
    after: int
    """The number of the last backward pass before it."""
    rate: float
    """The highest rate that it left in any group."""
    is_told: bool = False
    """Whether it was given a place or a metric, so that the number of calls means nothing."""


@dataclass(frozen=True)
class Course:
    """What a copy of a schedule did, from where the real one stood at the first backward pass."""

    points: tuple[tuple[int, float], ...]
    """Numbers of steps, each with the highest rate of any group. Far ones are sparse."""
    peak: int
    low: int
    """The places in `points` where the first rise ends, and where the fall after it does."""
    ignores_the_rate: bool = False
    """Whether it sets the same rate whatever it finds in the group."""


@dataclass(frozen=True)
class ScheduleState:
    kind: str
    drives: bool
    """Whether it writes to the groups of the optimizer that is stepping."""
    is_astray: bool
    """Whether it belongs to another optimizer of the same weights, which has never stepped."""
    ticks: tuple[Tick, ...] = ()
    """Those since any optimizer's last call."""
    course: Course | None = None
    """Only the last step has it."""


@dataclass(frozen=True)
class StrayOption:
    """A setting that the optimizer's code never reads."""

    name: str
    value: str
    meant: str = ""
    """The option that it resembles, if any."""
    in_force: str = ""


@dataclass(frozen=True)
class NewRows:
    """Rows that were added to a frozen embedding, and that the data uses."""

    weight: str
    first: int
    end: int
    line: str


@dataclass(frozen=True)
class Loops:
    """The script's `for` loops round a step's first backward pass."""

    turns: int = 0
    """How often the innermost one runs in all, at least."""
    counter: int | None = None
    """The innermost one's own count, if it has one."""


@dataclass(frozen=True)
class Setup:
    schedules: tuple[ScheduleState, ...] = ()
    """In the order in which they were found, so that each keeps its place."""
    strays: tuple[StrayOption, ...] = ()
    new_rows: tuple[NewRows, ...] = ()
    loops: Loops = field(default_factory=Loops)
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The elements of each whole weight, for those that no earlier step has listed."""
    vectors: tuple[str, ...] = ()
    """Those of `sizes` that have one dimension at most, as biases and norms have."""
