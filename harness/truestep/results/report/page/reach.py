"""What a run left out."""

from __future__ import annotations

from collections.abc import Iterable

from truestep.results.report import words
from truestep.results.report.scripts import link_of
from truestep.results.storage.records import CaseRecord, RunRecord


def left_out(run: RunRecord) -> dict[tuple[str, str], set[str]]:
    """The operators with calls that were not judged, by target and reason."""
    found: dict[tuple[str, str], set[str]] = {}
    for case in run.cases:
        for name, reason in (case.operators_not_judged or {}).items():
            found.setdefault((case.target, reason), set()).add(name)
    return found


def by_reason(cases: Iterable[CaseRecord], outcome: str) -> dict[tuple[str, str], list[str]]:
    """The ids of the cases with this outcome, by target and reason. Links have their own list."""
    reasons: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        if case.outcome == outcome and not link_of(case.id):
            reasons.setdefault((case.target, case.reason), []).append(case.id)
    return {key: sorted(ids, key=words.natural) for key, ids in reasons.items()}
