"""A run's watched and guarded scripts: their links, what those found, and what they left out."""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass
from typing import NamedTuple

from truestep.findings import Finding
from truestep.findings.phrases import count, listed
from truestep.results.storage.records import CaseRecord, Gap, RunRecord, ScriptRecord

# In the order of a training step.
QUESTIONS = {
    "kernels": "Is each operator's result right?",
    "backward": "Is the gradient the derivative of the forward pass?",
    "objective": "Does the loss train what the script means?",
    "loss": "Is the loss divided by the right count?",
    "combine": "Does the optimizer get the step's whole gradient?",
    "update": "Do the weights move by the optimizer's rule?",
    "settings": "Does each setting take effect, at its right pace?",
    "replicas": "Do the ranks hold the same weights?",
    "loop": "Do modes and batches change as they should?",
    "saved": "Is what was saved what was trained?",
    "resume": "Does a resume lose nothing?",
    "same-as": "Do the two commands train alike?",
}
STILL_RUNNING = "the job was still running when this was written, so this is the verdict so far"
_WATCH = "watch::"


class LinkFault(NamedTuple):
    """The first of a link's findings that share a kind, a cause and a line."""

    link: LinkRow
    state: str
    """One of failed, warning and known."""
    finding: Finding
    alike: int
    """How many more findings it stands for."""

    @property
    def onset(self) -> str:
        step, sound = self.finding.step, self.finding.sound_at
        if not step:
            return ""
        if sound is None or sound >= step:
            return f"first seen at step {step:,}"
        if sound == step - 1:
            return f"began at step {step:,}"
        return f"began after step {sound:,}, which was sound, and by step {step:,}"


@dataclass(frozen=True)
class LinkRow:
    case: CaseRecord
    name: str
    gap: Gap | None
    is_running: bool

    @property
    def question(self) -> str:
        return QUESTIONS[self.name]

    @property
    def reach(self) -> str:
        """How far the link falls short of being judged. Empty if it does not."""
        if self.gap and self.case.judged:
            return "judged in part"
        if self.gap or self.case.outcome == "error":
            return "not judged yet" if self.is_running and self.gap else "not judged"
        return ""

    @property
    def applies(self) -> bool:
        return self.case.outcome != "unsupported" or bool(self.gap)

    @property
    def tags(self) -> list[tuple[str, str]]:
        """The link's states, each with the CSS class that colours it."""
        outcome = self.case.outcome
        tags: list[tuple[str, str]] = [(outcome, outcome)] * (outcome in ("failed", "known"))
        tags += [("warning", "warning")] * bool(self.case.warnings and outcome != "failed")
        tags += [(self.reach, "warning")] * bool(self.reach)
        return tags or [("passed" if self.applies else "does not apply", outcome)]

    def faults(self) -> list[LinkFault]:
        own = "failed" if self.case.outcome == "failed" else "known"
        # With --strict, a warning is among the findings too.
        states = dict.fromkeys(self.case.warnings or (), "warning")
        states |= dict.fromkeys(self.case.findings, own)
        groups: dict[tuple[str, ...], list[Finding]] = collections.defaultdict(list)
        for found in sorted(states, key=lambda found: (found.step, -found.excess)):
            cause = found.cause or found.hint
            groups[states[found], found.stage, found.kind, cause, found.line].append(found)
        return [LinkFault(self, key[0], own[0], len(own) - 1) for key, own in groups.items()]


@dataclass(frozen=True)
class ScriptView:
    record: ScriptRecord
    """An older file has none, and gets one with only its label."""
    links: list[LinkRow]
    is_running: bool

    @functools.cached_property
    def faults(self) -> list[LinkFault]:
        """Failures before warnings and known failures, and the earliest of each first."""
        order = ("failed", "warning", "known")
        found = (fault for link in self.links for fault in link.faults())
        return sorted(found, key=lambda fault: (order.index(fault.state), fault.finding.step))

    @property
    def left_out(self) -> list[LinkRow]:
        return [link for link in self.links if link.reach]

    @property
    def operators_left_out(self) -> int:
        return len({name for link in self.links for name in link.case.operators_not_judged or ()})

    @property
    def headline(self) -> str:
        if self.record.headline:
            return self.record.headline
        failed = [link.name for link in self.links if link.case.outcome == "failed"]
        lacking = [link.name for link in self.left_out if not link.gap or link.gap.blocks]
        verdict = f"NO VERDICT without {listed(lacking)}" if lacking else "SOUND"
        verdict = f"FAILED in {listed(failed)}" if failed else verdict
        judged = sum(link.applies for link in self.links) - len(self.left_out)
        return f"{verdict}: {count(judged, 'link')} judged, {len(self.left_out)} not judged"

    @property
    def extent(self) -> str:
        """How many steps were judged, if the file says."""
        if jobs := self.record.timelines:
            judged, made = (sum(j.steps_judged for j in jobs), sum(j.steps for j in jobs))
            return f"{judged:,} of {count(made, 'step')} judged" + " so far" * self.is_running
        return f"{count(self.record.steps, 'step')} judged" if self.record.steps else ""


def link_of(case_id: str) -> tuple[str, str] | None:
    """The link and the script's label, if the case is a script's.

    A user's test_watch.py has ids that begin alike.
    """
    name, _, label = case_id.removeprefix(_WATCH).partition("[")
    is_a_link = case_id.startswith(_WATCH) and name in QUESTIONS
    return (name, label.removesuffix("]")) if is_a_link else None


def scripts_of(run: RunRecord) -> list[ScriptView]:
    """Each script of the run. A guarded job's results are written while it runs, as incomplete."""
    gaps, order = {gap.name: gap for gap in run.gaps}, list(QUESTIONS)
    records = {record.label: record for record in run.scripts}
    cases: dict[str, dict[str, CaseRecord]] = collections.defaultdict(dict)
    for case in run.cases:
        if link := link_of(case.id):
            cases[link[1]][link[0]] = case
    views = []
    for label, own in cases.items():
        record = records.get(label, ScriptRecord(label=label))
        is_running = bool(record.timelines) and not (run.complete or label)
        names = sorted(own, key=order.index)
        links = [LinkRow(own[name], name, gaps.get(own[name].id), is_running) for name in names]
        views.append(ScriptView(record, links, is_running))
    return views
