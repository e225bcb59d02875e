"""The figures that the page's scripts draw and list."""

from __future__ import annotations

import math
from collections.abc import Iterable

from truestep.results.report import words
from truestep.results.report.levels import Point, Trend
from truestep.results.report.page import anchors
from truestep.results.storage.records import CaseRecord


def series(trend: Trend) -> dict[str, object]:
    """The data for a trend's chart. A run that is in no history is one night."""
    figure = trend.counted.samples_per_second
    points = trend.points or [Point(0, figure, figure if trend.case.valid_speed else None)]
    levels = [point.level for point in points]
    return {
        "name": anchors.of_trend(trend),
        "target": trend.target.name,
        "place": words.ran_on(trend.target),
        "standIn": "" if trend.target.hardware else words.backend(trend.target),
        "nights": _stretches(point.night for point in points),
        "values": [_short(point.value, 6) for point in points],
        # Only where the level changes; null begins a run of invalid figures.
        "levels": {
            index: _short(level, 6)
            for index, level in enumerate(levels)
            if index == 0 or level != levels[index - 1]
        },
        "shifts": [
            {"night": s.night, "lines": [f"level {words.change(s.ratio)}", *s.versions]}
            for s in trend.shifts
        ],
        "state": trend.state,
    }


def _stretches(nights: Iterable[int]) -> list[list[int]]:
    """The first night and the length of each unbroken stretch."""
    stretches: list[list[int]] = []
    for night in nights:
        if stretches and sum(stretches[-1]) == night:
            stretches[-1][1] += 1
        else:
            stretches.append([night, 1])
    return stretches


def layers(case: CaseRecord) -> list[dict[str, str | float | None]]:
    return [
        {"tensor": layer.tensor, "error": _short(layer.error), "limit": _short(layer.limit)}
        for layer in case.layers or ()
        if _short(layer.limit)
    ]


def curves(case: CaseRecord) -> dict[str, list[dict[str, float | None]]]:
    return {
        label: [{"x": _short(step, 9), "y": _short(loss, 7)} for step, loss in points]
        for label, points in (case.curves or {}).items()
    }


def _short(value: float | None, digits: int = 5) -> float | None:
    """`value` rounded, or None if not finite: JSON has no NaN, and a chart needs few digits."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None
