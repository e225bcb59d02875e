"""What the page's search looks through: every case of every job, and every benchmark."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from truestep.results import units
from truestep.results.report import words
from truestep.results.report.digest import Digest
from truestep.results.report.levels import counted
from truestep.results.report.page import anchors
from truestep.results.storage.records import CaseRecord

NOT_RUN = "not run"
_LONGEST_NOTE, _MOST_NAMES = 400, 1000
_FILE = re.compile(
    r"(?<![\w./-])[\w./-]+\.(?:py|log|json|toml|ya?ml|pt|bin|safetensors)\b(?::\d+)?"
)


class _Kind(NamedTuple):
    """What many rows share, and so is written once."""

    job: str
    """The row's job. Empty for the job that the page shows in full."""
    target: str
    outcome: str
    state: str
    """The state under which the table of suites counts the row."""
    tags: tuple[tuple[str, str], ...] = ()
    """What is shown in place of the outcome and the state, each with its CSS class."""


class _Row(NamedTuple):
    kind: _Kind
    case: str
    note: str
    names: str = ""
    """The tensors, modules and files that the case names, one to a line."""
    benchmark: str = ""
    """The name of a series' entry, if tonight's cases do not lead to it."""


def index(digest: Digest) -> dict[str, object]:
    """The search index for page.js. A row is the end of a case's id, and its texts by number."""
    notes: dict[str, int] = {}
    groups: dict[tuple[_Kind, str], list[list[str | int]]] = collections.defaultdict(list)
    for kind, case, note, names, benchmark in _rows(digest):
        check, bracket, rest = case.partition("[")
        note = note if len(note) <= _LONGEST_NOTE else f"{note[:_LONGEST_NOTE]}…"
        row: list[str | int] = [rest, notes.setdefault(note, len(notes))]
        row += [notes.setdefault(names, len(notes))] if names or benchmark else []
        groups[kind, check + bracket].append([*row, benchmark] if benchmark else row)
    listed = [
        {**kind._asdict(), "start": start, "rows": own} for (kind, start), own in groups.items()
    ]
    stand_ins = {
        job: {name: words.backend(t) for name, t in own.targets.items() if not t.hardware}
        for job, own in _jobs(digest)
    }
    return {"notes": list(notes), "groups": listed, "standIns": stand_ins}


def _jobs(digest: Digest) -> list[tuple[str, Digest]]:
    return [("", digest), *((other.job, other) for other in digest.others)]


def _rows(digest: Digest) -> Iterator[_Row]:
    for job, own in _jobs(digest):
        tags = {
            trend.case.id: ((trend.case.outcome, trend.case.outcome), (state, state))
            for state in ("suspect", "faster")
            for trend in own.having(state)
            if not trend.rise
        }
        links = {k.case.id: (tuple(k.tags), s.record.command) for s in own.scripts for k in s.links}
        for case in own.run.cases:
            shown, command = links.get(case.id, (tags.get(case.id, ()), ""))
            alike = _Kind(job, case.target, case.outcome, own.states[case.target, case.id], shown)
            yield _Row(alike, case.id, _note(case), _names(case, command))
    timed = {trend.case.id for trend in digest.trends if trend.is_absent}
    for kind, note in (("unrun", "it failed when it last ran"), ("missing", "it ran last time")):
        for case in (c.case for c in digest.changes.get(kind, ()) if c.case.id not in timed):
            yield _Row(_Kind("", case.target, NOT_RUN, NOT_RUN), case.id, note)
    ran = {(case.target, case.id) for case in digest.run.cases}
    for trend in (trend for trend in digest.trends if trend.is_absent):
        place = words.ran_on(trend.target)
        note = f"a benchmark, last measured on {digest.day(trend.points[-1].night)} on {place}"
        # A slowdown stands without a figure. The table counts it here, unless it has a case.
        state = "slower" if trend.state == "slower" else "heavier" if trend.rise else NOT_RUN
        has_a_case = (trend.target.name, trend.case.id) in ran
        absent = _Kind(trend.job, trend.target.name, NOT_RUN, NOT_RUN if has_a_case else state)
        yield _Row(absent, trend.case.id, note, "", anchors.of_trend(trend))


def _names(case: CaseRecord, command: str) -> str:
    found = (*case.findings, *(case.warnings or ()))
    names = [command, case.bundle or "", *_FILE.findall(case.reason)]
    names += [name for f in found for name in (f.line, f.module, f.operator, f.device)]
    names += [finding.tensor for finding in found]
    return "\n".join(list(dict.fromkeys(filter(None, names)))[:_MOST_NAMES])


def _note(case: CaseRecord) -> str:
    parts = [words.first_line(case) if case.reason else "", words.cause(case)]
    if speed := case.valid_speed:
        parts.append(f"a benchmark, at {units.figure(counted(speed).samples_per_second)} samples/s")
    elif case.throughput:
        parts.append(f"a benchmark, whose figure is invalid: {words.why_invalid(case)}")
    elif case.outcome == "passed" and case.judged and not case.reason:
        closest = f", and the closest came to {units.percent(case.closest)} of its limit"
        parts.append(f"{words.count(case.judged, 'comparison')} made{closest * bool(case.closest)}")
    if case.not_judged:
        parts.append(f"{words.count(case.not_judged, 'comparison')} too noisy to judge")
    return "; ".join(filter(None, parts))
