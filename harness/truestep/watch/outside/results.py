"""A script's verdict in the format of every other run, with one case to a link."""

from __future__ import annotations

import truestep
from truestep.findings import Finding
from truestep.results.storage.records import (
    CaseRecord,
    Gap,
    RunRecord,
    ScriptRecord,
    StoredFinding,
    TargetRecord,
    first_explained,
)
from truestep.results.storage.secrets import Secrets
from truestep.watch.outside import text
from truestep.watch.outside.request import TARGET, as_line
from truestep.watch.outside.verdict import Link, Watched, case_id

_MOST_SIGHTS = 3


def results_of(watched: Watched, secrets: Secrets, label: str = "") -> RunRecord:
    """`label` tells apart the scripts of one pytest run."""
    target = TargetRecord(name=TARGET, versions=dict(watched.versions))
    if watched.processes:
        # A script runs on what its user runs it on, and nothing stands in for that.
        target.backend, target.hardware = "script", True
        target.description = text.ran_on(watched)
    notes = [
        *text.notes(watched),
        *text.files(watched.set_aside),
        *filter(None, [watched.trackers]),
    ]
    notes += [f"log: {log}" for log in watched.logs]
    target.notes = tuple(f"{label}: {note}" if label else note for note in notes)
    links = watched.links.values()
    cases = [_case(watched, link, label) for link in links]
    accepted = watched.watch.accepted_gaps
    record = RunRecord(
        truestep=truestep.__version__,
        started=watched.started,
        complete=watched.is_complete,
        judged=tuple(c.id for k, c in zip(links, cases) if k.applies and not k.is_left_out),
        gaps=[
            Gap(case.id, "case", TARGET, True, "no_verdict", text.gap(link), link.name in accepted)
            for link, case in zip(links, cases)
            if link.is_left_out and link.outcome != "error"
        ],
        targets=[target],
        cases=cases,
        scripts=[
            ScriptRecord(
                command=as_line(watched.watch.command),
                label=label,
                headline=text.headline(watched),
                steps=watched.steps_judged,
                timelines=tuple(watched.timelines),
            )
        ],
    )
    return secrets.masked(record)


def _case(watched: Watched, link: Link, label: str) -> CaseRecord:
    failing = [*link.failures, *(link.warnings if watched.watch.strict else ())]
    case = CaseRecord(
        id=case_id(link.name, label),
        suite=TARGET,
        target=TARGET,
        outcome=link.outcome,
        seconds=round(watched.seconds / len(watched.links), 3),
        reason=text.reason(link),
        findings=tuple(map(_stored, (*failing, *(finding for finding, _ in link.known)))),
        warnings=tuple(map(_stored, link.warnings)) or None,
        trains=tuple(link.trains) or None,
        judged=link.verdict.judged,
        not_judged=link.verdict.blind,
        operators=dict(sorted(link.verdict.operators.items())) or None,
        operators_not_judged=link.verdict.operators_not_judged or None,
        row=link.verdict.row,
        sights=tuple(dict.fromkeys(link.verdict.sights))[:_MOST_SIGHTS] or None,
        closest=round(link.verdict.closest, 3),
        bit_exact=link.verdict.bit_exact,
    )
    if link.outcome == "failed":
        explained = first_explained(failing)
        case.stage = failing[0].stage
        case.cause, case.hint = (explained.cause, explained.hint) if explained else ("", "")
    if link.outcome in ("failed", "error"):
        case.rerun = watched.watch.rerun()
    return case


def _stored(finding: Finding) -> StoredFinding:
    return StoredFinding(**vars(finding))
