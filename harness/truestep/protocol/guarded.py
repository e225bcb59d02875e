"""What `truestep guard` and the recorders in a job's processes say to each other.

A process's folder holds `process`, its `pulse`, and a folder for each look. A look's folder has a
`look`, and the records that `watch` keeps of a script. Its name ends in `.open` until it is whole.
The first rank's folder also holds what guard has `judged`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping

from truestep.protocol.messages import Request
from truestep.protocol.order import FetchedBatch
from truestep.protocol.watched import LinkVerdict

STEPS, SAVES, LAST = "steps", "saves", "last"
"""What a look is at: some steps of all ranks, the files of one step, or a job that has finished."""
OPEN = ".open"
MOST_WAITING = 16
"""The looks of a process that may wait to be judged. That keeps its disk from growing."""


@dataclass(frozen=True)
class EpochStart:
    """One of the first batches of an epoch, and the step that trained on it."""

    batch: FetchedBatch
    step: int


@dataclass(frozen=True)
class Counts:
    """What the counters have seen of all the steps so far."""

    losses: tuple[tuple[int, float], ...] = ()
    rates: tuple[tuple[int, float], ...] = ()
    not_finite: int = 0
    """How many steps had a loss that is not finite."""
    first_not_finite: int = 0
    not_finite_since: int = 0
    """The step from which no loss has been finite, or 0."""
    rateless_since: int = 0
    """The step from which the rate has been next to nothing, or 0."""
    ticks: int = 0
    """How often any schedule was stepped."""
    schedules: tuple[str, ...] = ()
    """The classes of the schedules that drive an optimizer."""
    epoch_starts: tuple[EpochStart, ...] = ()
    line: str = ""
    """Where the last backward pass of a look was called."""


@dataclass(frozen=True)
class Look:
    kind: str
    first: int
    """The number of its first step. Ranks that look together have the same."""
    reasons: tuple[str, ...] = ()
    shares: int = 1
    """In how many looks every weight has had its turn."""
    counts: Counts = field(default_factory=Counts)
    waiting: tuple[str, ...] = ()
    """The functions that have to be called, and so are judged when the job has finished."""


@dataclass(frozen=True)
class Pulse:
    """How far a process is. It is written in place, which works on a full disk too."""

    steps: int = 0
    spent: float = 0.0
    """The share of the time since the first look that guarding has taken."""
    unguarded_from: int = 0
    why: str = ""


PULSE_BYTES = 1024


@dataclass(frozen=True)
class Judged:
    """What guard tells a job's first rank."""

    seconds: float = 0.0
    """The CPU time that it has spent for each rank, since it judged the first look."""
    looks: int = 0
    doubts: int = 0
    """How often it has asked for another look."""


@dataclass(frozen=True)
class LookVerdict:
    links: Mapping[str, LinkVerdict]
    steps: tuple[int, ...]
    """The numbers of the steps that were judged."""
    seconds: float
    """All the CPU time that the judge's process has used."""


@dataclass(frozen=True)
class JudgeLook(Request[LookVerdict]):
    """Judge one look. Each path is a rank's folder of that look."""

    folders: tuple[Path, ...]
    first: tuple[Path, ...] = ()
    earlier: tuple[Path, ...] = ()
    """The job's first look, and a later one that shows what was usual before."""
