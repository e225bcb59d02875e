"""The report as one HTML file that needs no network."""

from __future__ import annotations

import base64
import collections
import hashlib
import importlib.resources

import jinja2
from markupsafe import Markup

from truestep.results import units
from truestep.results.operators import forms
from truestep.results.operators.table import STATES, tables_of
from truestep.results.report import summary, words
from truestep.results.report.digest import Digest
from truestep.results.report.levels import Trend
from truestep.results.report.page import (
    anchors,
    causes,
    charts,
    course,
    grid,
    reach,
    search,
    training,
)
from truestep.results.storage.history import Series

_STATE_ORDER = ("slower", "invalid", "suspect", "faster")
_MOST_CHARTED, _MOST_DETAILED = 200, 50


def render(digest: Digest) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("truestep.results.report"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    run, groups, failures = digest.run, summary.groups(digest), causes.causes(digest)
    cases = sorted(run.cases, key=lambda case: words.natural(case.id))
    learning = [case for case in cases if case.curves and case.outcome != "failed"]
    in_turns = causes.in_turns(failures)
    charted = in_turns[:_MOST_CHARTED] + learning
    tables = tables_of(run)
    data = {
        "nights": digest.days or [words.day(digest.started)],
        "search": search.index(digest),
        "series": [charts.series(trend) for trend in digest.trends],
        "layers": {case.id: layers for case in charted if (layers := charts.layers(case))},
        "curves": {case.id: charts.curves(case) for case in charted if case.curves},
        "operators": grid.for_script(tables.values()),
    }
    courses = [(script, own) for script in digest.scripts for own in course.courses(script)]
    own = ["page.js", *["operators.js"] * bool(tables), *["course.js"] * bool(courses)]
    styles = ["page.css", *["scripts.css"] * bool(digest.scripts), "print.css"]
    scripts = ["".join(map(_asset, own))]
    # The library is 200 KiB, which a page without charts can do without.
    has_lines = digest.trends[1:] or any(trend.points[1:] for trend in digest.trends)
    if has_lines or data["layers"] or data["curves"]:
        own += ["charts.js", "figures.js", "compare.js"]
        scripts = [_chart_library(), "".join(map(_asset, own))]
    trends = list(enumerate(digest.trends))
    return environment.get_template("page.html").render(
        digest=digest,
        words=words,
        units=units,
        summary=summary,
        anchors=anchors,
        link=anchors.link,
        news=[(group, causes.folded(group, failures)) for group in groups],
        pasts={item.case: item.past for group in groups for item in group.items if item.past},
        failures=failures,
        detailed={case.id for case in in_turns[:_MOST_DETAILED]},
        released_numbers=anchors.released_numbers(digest),
        course=course,
        courses=courses,
        reaches={k.case.id: k.reach for script in digest.scripts for k in script.left_out},
        training=training,
        trainings=training.trainings(run),
        tables=tables,
        faults=grid.faults,
        forms=forms,
        states=STATES,
        left_out=reach.left_out(run),
        known=reach.by_reason(run.cases, "known"),
        unsupported=reach.by_reason(run.cases, "unsupported"),
        noisy=[case for case in cases if case.not_judged],
        places=_places(digest.trends),
        series={t.case.id: i for i, t in trends if (t.state != "absent" or t.rise) and not t.job},
        learning=learning,
        data=data,
        for_script=_visible(data),
        style=Markup("".join(map(_asset, styles))),
        scripts=list(map(Markup, scripts)),
        hashes=list(map(_hash, scripts)),
    )


def _visible(value: object) -> object:
    """`value` with its control characters escaped.

    Every text on the page and in its charts passes through here. Markup already has.
    """
    if isinstance(value, dict):
        return {_visible(key): _visible(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_visible, value))
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return words.visible(str(value)) if is_text else value


def _asset(name: str) -> str:
    return (importlib.resources.files("truestep.results.report") / "templates" / name).read_text(
        "utf-8"
    )


def _chart_library() -> str:
    """Chart.js, which draws on a canvas, where a label is never markup.

    The file is `dist/chart.umd.js` of its npm package, unchanged. Its source map is not shipped.
    """
    return _asset("chart.umd.js").partition("//# sourceMappingURL")[0]


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _places(trends: list[Trend]) -> list[list[tuple[int, Trend]]]:
    """Series by what they ran on, so that a stand-in's figures never sit among hardware's."""

    def order(entry: tuple[int, Trend]) -> tuple[bool, bool, int, list[tuple[int, str]]]:
        state = "slower" if entry[1].rise else entry[1].state
        rank = _STATE_ORDER.index(state) if state in _STATE_ORDER else len(_STATE_ORDER)
        return bool(entry[1].job), state == "absent", rank, words.natural(entry[1].case.id)

    places: dict[Series, list[tuple[int, Trend]]] = collections.defaultdict(list)
    for index, trend in sorted(enumerate(trends), key=order):
        places[Series.of(trend.target.name, trend.target)].append((index, trend))
    return list(places.values())
