"""How far a run reached: the links of its scripts, and what it left out."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

from truestep.results.storage.records import CaseRecord, RunRecord

# In the order of a training step.
_QUESTIONS = {
    "kernels": "Is each operator's result right?",
    "backward": "Is the gradient the derivative of the forward pass?",
    "objective": "Does the loss train what the script means?",
    "loss": "Is the loss divided by the right count?",
    "combine": "Does the optimizer get the step's whole gradient?",
    "update": "Do the weights move by the optimizer's rule?",
    "settings": "Does each setting take effect, at its right pace?",
    "replicas": "Do the ranks hold the same weights?",
    "loop": "Do modes and batches change as they should?",
    "resume": "Does a resume lose nothing?",
    "same-as": "Do the two commands train alike?",
}
_WATCH = "watch::"


class LinkRow(NamedTuple):
    case: CaseRecord
    name: str
    question: str
    state: str
    tone: str
    """The CSS class that colours the row."""


def scripts(run: RunRecord) -> dict[str, list[LinkRow]]:
    """The links of each script by its label, which is empty for the script of `truestep watch`."""
    gaps, order = {gap.name for gap in run.gaps}, list(_QUESTIONS)
    found: dict[str, list[LinkRow]] = collections.defaultdict(list)
    for case in filter(_is_a_link, run.cases):
        name, _, label = case.id.removeprefix(_WATCH).partition("[")
        link = LinkRow(case, name, _QUESTIONS[name], *_state(case, case.id in gaps))
        found[label.removesuffix("]")].append(link)
    return {label: sorted(own, key=lambda x: order.index(x.name)) for label, own in found.items()}


def _is_a_link(case: CaseRecord) -> bool:
    """Whether a case is a watched script's link.

    A user's test_watch.py has ids that begin alike.
    """
    name = case.id.removeprefix(_WATCH).partition("[")[0]
    return case.id.startswith(_WATCH) and name in _QUESTIONS


def _state(case: CaseRecord, is_a_gap: bool) -> tuple[str, str]:
    if case.outcome == "unsupported":
        return ("not judged", "warning") if is_a_gap else ("does not apply", "unsupported")
    if case.warnings and case.outcome != "failed":
        return "warning", "warning"
    return case.outcome, case.outcome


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
        if case.outcome == outcome and not _is_a_link(case):
            reasons.setdefault((case.target, case.reason), []).append(case.id)
    return reasons
