"""The report as one HTML file that needs no network."""

from __future__ import annotations

import base64
import collections
import hashlib
import importlib.resources
import math
from collections.abc import Iterable

import jinja2
from markupsafe import Markup

from truestep.errors import SetupError
from truestep.planning import units
from truestep.report import summary, words
from truestep.report.changes import BAD_CHANGES
from truestep.report.digest import Digest, Trend
from truestep.storage.history import Series
from truestep.storage.records import CaseRecord

_STATE_ORDER = ("slower", "invalid", "suspect", "faster")
_MOST_CHARTED = 200


def render(digest: Digest) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("truestep.report"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    failures = _failures(digest)
    learning = [c for c in digest.run.cases if c.curves and c.outcome != "failed"]
    series = {
        t.case.id: i for i, t in enumerate(digest.trends) if t.state != "absent" and not t.job
    }
    anchors = {name: f"series-{index}" for name, index in series.items()}
    anchors |= {case.id: f"failure-{i}" for i, cases in enumerate(failures) for case in cases}
    charted = [cases[0] for cases in failures[:_MOST_CHARTED]] + learning
    data = {
        "nights": digest.days,
        "series": [_series(trend) for trend in digest.trends],
        "layers": {case.id: _layers(case) for case in charted if _layers(case)},
        "curves": {case.id: _curves(case) for case in charted if case.curves},
    }
    scripts = [_chart_library(), _asset("page.js")]
    return environment.get_template("page.html").render(
        digest=digest,
        words=words,
        units=units,
        groups=summary.groups(digest),
        summary=summary,
        places=_places(digest.trends),
        failures=failures,
        learning=learning,
        links=[case for case in digest.run.cases if case.id.startswith("watch::")],
        excuses=_excuses(digest.run.cases),
        anchors=anchors,
        series=series,
        data=data,
        for_script=_visible(data),
        style=Markup(_asset("page.css")),
        scripts=list(map(Markup, scripts)),
        hashes=list(map(_hash, scripts)),
    )


def _visible(value: object) -> object:
    """Every text on the page and in its charts passes through here. Markup already has."""
    if isinstance(value, dict):
        return {_visible(key): _visible(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_visible, value))
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return words.visible(str(value)) if is_text else value


def _asset(name: str) -> str:
    return (importlib.resources.files("truestep.report") / "templates" / name).read_text("utf-8")


def _chart_library() -> str:
    """Chart.js draws on a canvas, where a label is never markup. The chartkick package ships it."""
    try:
        files = importlib.resources.files("chartkick") / "django" / "static" / "chartkick"
        return (files / "Chart.bundle.js").read_text("utf-8")
    except (ImportError, OSError):
        raise SetupError(
            "the report needs Chart.js; run: pip install 'chartkick>=1.1,<2'"
        ) from None


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _failures(digest: Digest) -> list[list[CaseRecord]]:
    """New failures first. Errors with the same message share one entry."""
    entries: dict[tuple[str, str], list[CaseRecord]] = collections.defaultdict(list)
    for kind in BAD_CHANGES:
        for case in (change.case for change in digest.changes.get(kind, ())):
            if case.outcome == "failed":
                entries["failed", case.id].append(case)
            elif case.outcome == "error":
                entries["error", case.reason].append(case)
    return list(entries.values())


def _excuses(cases: Iterable[CaseRecord]) -> dict[str, dict[tuple[str, str], list[str]]]:
    """Known and unsupported cases, by target and reason."""
    excuses: dict[str, dict[tuple[str, str], list[str]]] = {"known": {}, "unsupported": {}}
    for case in cases:
        if case.outcome in excuses:
            key = case.target, case.reason
            excuses[case.outcome].setdefault(key, []).append(case.id)
    return {outcome: reasons for outcome, reasons in excuses.items() if reasons}


def _places(trends: list[Trend]) -> list[list[tuple[int, Trend]]]:
    """Series by what they ran on, so that a stand-in's figures never sit among hardware's."""

    def order(entry: tuple[int, Trend]) -> tuple[bool, bool, int, str]:
        state = entry[1].state
        rank = _STATE_ORDER.index(state) if state in _STATE_ORDER else len(_STATE_ORDER)
        return bool(entry[1].job), state == "absent", rank, entry[1].case.id

    places: dict[Series, list[tuple[int, Trend]]] = collections.defaultdict(list)
    for index, trend in sorted(enumerate(trends), key=order):
        places[Series.of(trend.target.name, trend.target)].append((index, trend))
    return list(places.values())


def _series(trend: Trend) -> dict[str, object]:
    """For page.js."""
    levels = [point.level for point in trend.points]
    return {
        "nights": [point.night for point in trend.points],
        "values": [_short(point.value) for point in trend.points],
        # Only where the level changes; null begins a run of invalid figures.
        "levels": {
            index: _short(level)
            for index, level in enumerate(levels)
            if index == 0 or level != levels[index - 1]
        },
        "shifts": [
            {"night": s.night, "lines": [f"level {words.change(s.ratio)}", *s.versions]}
            for s in trend.shifts
        ],
        "state": trend.state,
    }


def _layers(case: CaseRecord) -> list[dict[str, str | float | None]]:
    return [
        {"tensor": layer.tensor, "error": _short(layer.error), "limit": _short(layer.limit)}
        for layer in case.layers or ()
        if _short(layer.limit)
    ]


def _curves(case: CaseRecord) -> dict[str, list[dict[str, float | None]]]:
    return {
        label: [{"x": _short(step, 9), "y": _short(loss, 7)} for step, loss in points]
        for label, points in (case.curves or {}).items()
    }


def _short(value: float | None, digits: int = 5) -> float | None:
    """JSON has no NaN, and a chart needs few digits."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None
