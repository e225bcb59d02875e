"""The figures that the page's scripts draw and list."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from truestep.results.report import words
from truestep.results.report.levels import Point, Trend
from truestep.results.report.page import anchors
from truestep.results.storage.records import CaseRecord

# The sizes that `RunSpec.label` leaves out of an id.
_UNSAID = {"mb": 2, "acc": 1, "rep": 1}
_MOST_NAMED = 12


def series(trend: Trend) -> dict[str, object]:
    """The data for a trend's chart. A run that is in no history is one night."""
    figure = trend.counted.samples_per_second
    points = trend.points or [Point(0, figure, figure if trend.case.valid_speed else None)]
    levels = [point.level for point in points]
    return {
        "name": anchors.of_trend(trend),
        "target": trend.target.name,
        **_settings(trend),
        "first": _short(trend.throughput.samples_per_second, 6),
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


def _settings(trend: Trend) -> dict[str, object]:
    """The parts of an id such as SUITE::CHECK[TARGET:CONFIGURATION-SETTING-SETTING-vs-BASELINE]."""
    check, _, inside = trend.case.id.removeprefix("throughput::").partition("[")
    title = inside.removesuffix("]").partition("-vs-")[0]
    scope, *settings = title.removeprefix(trend.target.name).split("-")
    for kind, default in _UNSAID.items():
        if settings and not any(re.fullmatch(rf"{kind}\d+", word) for word in settings):
            settings.append(f"{kind}{default}")
    return {
        "title": title or f"{check} on {trend.target.name}",
        "check": check,
        "config": scope.removeprefix(":"),
        "settings": settings,
    }


def _stretches(nights: Iterable[int]) -> list[list[int]]:
    """The first number and the length of each unbroken stretch."""
    stretches: list[list[int]] = []
    for night in nights:
        if stretches and sum(stretches[-1]) == night:
            stretches[-1][1] += 1
        else:
            stretches.append([night, 1])
    return stretches


def layers(case: CaseRecord) -> list[dict[str, object]]:
    """The bars of a failure's chart. Some red ones are numbered, and named below it."""
    own = [layer for layer in case.layers or () if _short(layer.limit)]
    errors = [_short(layer.error) for layer in own]
    excess = [math.inf if e is None else e / (k.limit or 1) for e, k in zip(errors, own)]
    red = [place for place in range(len(own)) if excess[place] > 1]
    # Each stretch of red bars has its worst one named, before any has a second.
    stretches = ([*range(first, first + length)] for first, length in _stretches(red))
    ranked = (enumerate(sorted(one, key=lambda place: -excess[place])) for one in stretches)
    turns = sorted((turn, -excess[place], place) for one in ranked for turn, place in one)
    named = sorted(place for *_, place in turns[:_MOST_NAMED])
    return [
        {"tensor": layer.tensor, "error": errors[place], "limit": _short(layer.limit)}
        | ({"mark": named.index(place) + 1 if place in named else 0} if excess[place] > 1 else {})
        for place, layer in enumerate(own)
    ]


def curves(case: CaseRecord) -> dict[str, list[dict[str, float | None]]]:
    return {
        label: [{"x": _short(step, 9), "y": _short(loss, 7)} for step, loss in points]
        for label, points in (case.curves or {}).items()
    }


def _short(value: float | None, digits: int = 5) -> float | None:
    """`value` rounded, or None if not finite: JSON has no NaN, and a chart needs few digits."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None
