"""A guarded job along its steps, laid out for a picture that needs no script.

Every place is a share of the picture's width or height, from 0 to 100.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from truestep.findings.timeline import REASONS, Looked, Timeline
from truestep.results.report.scripts import LinkFault, ScriptView

_MOST_PINS = 20
# A spike this many times the least loss would flatten the rest of a linear curve.
_LOGARITHMIC_FROM = 30


class StepCurve(NamedTuple):
    title: str
    points: str
    top: float
    bottom: float
    is_logarithmic: bool


class LaneMarks(NamedTuple):
    """The looks of one lane that ended alike, as SVG paths."""

    state: str
    sure: str
    """The steps that were looked at."""
    among: str
    """The stretches that stand for several looks, and have steps between those."""


class FaultPin(NamedTuple):
    number: int
    fault: LinkFault
    start: float
    end: float


class StepLane(NamedTuple):
    name: str
    marks: list[LaneMarks]
    pins: Sequence[FaultPin] = ()


class CourseChart:
    def __init__(self, script: ScriptView, job: Timeline) -> None:
        self.job = job
        faults = [fault for fault in script.faults if _job_of(script, fault) is job]
        faults = sorted(faults[:_MOST_PINS], key=lambda fault: fault.finding.step)
        steps = [step for step, _ in (*job.losses, *job.rates)] + [look.last for look in job.looks]
        self.end = max(1, job.steps, *steps, *(fault.finding.step for fault in faults))
        self.pins = [self._pin(number, fault) for number, fault in enumerate(faults, 1)]
        seen = (name for look in job.looks for name in (*look.judged, *look.failed, *look.warned))
        self._links = list(dict.fromkeys([*(k.name for k in script.links if k.applies), *seen]))

    def place(self, step: float) -> float:
        """Step N fills the stretch from `place(N - 1)` to `place(N)`."""
        return round(100 * min(max(step, 0), self.end) / self.end, 3)

    def _pin(self, number: int, fault: LinkFault) -> FaultPin:
        step, sound = fault.finding.step, fault.finding.sound_at
        start = step - 1 if sound is None else min(sound, step - 1)
        return FaultPin(number, fault, self.place(start), self.place(step))

    @property
    def looks(self) -> int:
        return sum(look.looks for look in self.job.looks)

    def ticks(self) -> list[tuple[float, int]]:
        """At most six round steps, each with its place."""
        sizes = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        size = next(size for size in sizes if self.end // size <= 5)
        steps = {1, *range(size, self.end + 1, size)}
        return [(self.place(step - 0.5), step) for step in sorted(steps)]

    def curves(self) -> list[StepCurve]:
        curves = self._curve("loss", self.job.losses), self._curve("rate", self.job.rates)
        return [curve for curve in curves if curve]

    def _curve(self, title: str, given: Iterable[tuple[int, float]]) -> StepCurve | None:
        points = [(step, value) for step, value in given if math.isfinite(value)]
        if not points:
            return None
        values = [value for _, value in points]
        top, bottom = max(values), min(0, *values) if title == "rate" else min(values)
        is_logarithmic = bottom > 0 and top > _LOGARITHMIC_FROM * bottom
        high, low, *heights = map(math.log if is_logarithmic else float, (top, bottom, *values))
        downs = [100 * (high - own) / (high - low) if high > low else 50 for own in heights]
        pairs = [f"{self.place(step - 0.5):g},{y:.1f}" for (step, _), y in zip(points, downs)]
        # A lone point is drawn only as a line to itself.
        return StepCurve(title, " ".join([pairs[0], *pairs]), top, bottom, is_logarithmic)

    def link_lanes(self) -> list[StepLane]:
        def lane(name: str) -> StepLane:
            # In the order of painting, so that a failure is never covered.
            marks = [
                self._marks(state, [look for look in self.job.looks if _state(look, name) == state])
                for state in ("passed", "warning", "failed")
            ]
            pins = [pin for pin in self.pins if pin.fault.link.name == name]
            return StepLane(name, [own for own in marks if own.sure], pins)

        return list(map(lane, self._links))

    def reason_lanes(self) -> list[StepLane]:
        given = [reason for look in self.job.looks for reason in look.reasons]
        return [
            StepLane(
                why(name), [self._marks("why", [k for k in self.job.looks if name in k.reasons])]
            )
            for name in dict.fromkeys([*(name for name in REASONS if name in given), *given])
        ]

    def _marks(self, state: str, looks: Sequence[Looked]) -> LaneMarks:
        def box(first: int, last: int) -> str:
            left = self.place(first - 1)
            return f"M{left:g} 0H{self.place(last):g}V1H{left:g}z"

        several = [look for look in looks if look.looks > 1]
        sure = [box(look.first, look.last) for look in looks if look.looks <= 1]
        sure += [box(step, step) for look in several for step in (look.first, look.last)]
        return LaneMarks(state, "".join(sure), "".join(box(k.first, k.last) for k in several))


def why(reason: str) -> str:
    return REASONS.get(reason, reason)


def _state(look: Looked, link: str) -> str:
    if link in look.failed:
        return "failed"
    return "warning" if link in look.warned else "passed" * (link in look.judged)


def _job_of(script: ScriptView, fault: LinkFault) -> Timeline | None:
    """The job whose look met the fault. A finding does not name its job."""
    step, link = fault.finding.step, fault.link.name

    def fit(job: Timeline) -> tuple[bool, bool, bool]:
        met = [look for look in job.looks if link in (*look.failed, *look.warned)]
        return any(look.first <= step <= look.last for look in met), bool(met), step <= job.steps

    return max(script.record.timelines, key=fit) if step else None


def courses(script: ScriptView) -> list[CourseChart]:
    return [CourseChart(script, job) for job in script.record.timelines]
