"""What each watched script trains, laid out for pictures that need no script."""

from __future__ import annotations

import math
from typing import NamedTuple

from truestep.findings.training import RateCurve, Training
from truestep.results.storage.records import RunRecord


class Plot(NamedTuple):
    """A curve in a square of 100, whose y runs down."""

    path: str
    top: float
    end: float
    planned: float | None


def trainings(run: RunRecord) -> list[tuple[str, Training]]:
    """Each job with its script's label."""
    labelled = ((case.id.partition("[")[2].removesuffix("]"), case) for case in run.cases)
    return [(label, own) for label, case in labelled for own in case.trains or ()]


def plot(curve: RateCurve) -> Plot:
    points = [point for point in curve.points if all(map(math.isfinite, point))]
    end = max((place for place, _ in points), default=0) or 1
    top = max((rate for _, rate in points), default=0)
    path = " ".join(f"{100 * x / end:.2f},{100 - 100 * y / (top or 1):.2f}" for x, y in points)
    planned = 100 * curve.planned / end if 0 < curve.planned < 0.95 * end else None
    return Plot(path, top, end, planned)


def largest(training: Training) -> int:
    return max((k.decayed + k.undecayed + k.frozen for k in training.weights), default=0) or 1
