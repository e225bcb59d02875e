"""The requests that draw random numbers and that repeat work, with what they store and reply."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping

from truestep.protocol.messages import JobRequest
from truestep.protocol.requests import Plan
from truestep.trace import TraceFile

DRAWS = "calls_drawn"
"""The stem of a trace's files of draws, and the start of a finding's `call` in them."""
DRAWS_FORMAT = 1
FIRST_RESULTS, ODD_RESULTS = 1, 2
"""The steps under which a soak logs a call that varies: with its first result, and the others."""


@dataclass(frozen=True)
class Draw(JobRequest[TraceFile]):
    """As `Record`, for a plan that has `draws`."""

    plan: Plan
    folder: Path


@dataclass(frozen=True)
class Drawn:
    """One of `DRAWINGS` as the device took it. Its tensors are stored under its place."""

    key: str
    seed: int
    status: str = ""
    """`refused` or `not_judged` if it gave no numbers, and then `reason` says why."""
    reason: str = ""


@dataclass(frozen=True)
class DrawLog:
    device: str
    controls: tuple[str, ...]
    """Which of `seed`, `state` and `generator` the device offers."""
    drawn: tuple[Drawn, ...]
    parts: Mapping[str, tuple[str, ...]]
    """For each call, the other random operators that it goes through."""
    format: int = DRAWS_FORMAT


@dataclass(frozen=True)
class Soaked:
    record: TraceFile
    seconds: float
    """The time of the repeats, without building and warming up."""
    tries: Mapping[str, int] = field(default_factory=dict)
    """How many results each operator gave. A whole step has the empty name."""
    differing: Mapping[str, int] = field(default_factory=dict)
    """How many of them were not the first result, bit for bit."""
    outliers: Mapping[str, int] = field(default_factory=dict)
    """How many lay much further from the others than those lie from each other."""


@dataclass(frozen=True)
class SoakSteps(JobRequest[Soaked]):
    """Take one step over and over. Only the results that are worth judging get a state."""

    folder: Path
    count: int
    reloads: bool
    """Whether each starts from a checkpoint. Otherwise the spec's rate must be zero."""


@dataclass(frozen=True)
class SoakCalls(JobRequest[Soaked]):
    """Take two steps, and in each make every kind of call `count` times."""

    folder: Path
    count: int
    first_batch: int
