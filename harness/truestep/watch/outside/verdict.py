"""The verdict on a script: its links, with the known failures set aside, and the exit status."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truestep.findings import Finding, Verdict, in_order
from truestep.findings.timeline import Timeline
from truestep.findings.training import Training
from truestep.protocol.watched import LinkVerdict, Process
from truestep.results.storage.known import Excused, KnownFailure, sort_out
from truestep.results.storage.records import Outcome, now
from truestep.watch.outside.aside import SetAside
from truestep.watch.outside.request import TARGET, Watch


class Status(enum.IntEnum):
    SOUND = 0
    FAILED = 1
    BROKEN = 3
    BAD_OPTIONS = 4


@dataclass(frozen=True)
class Link:
    name: str
    outcome: Outcome
    summary: str
    """What was judged, or why nothing was."""
    failures: Sequence[Finding] = ()
    warnings: Sequence[Finding] = ()
    known: Sequence[Excused] = ()
    applies: bool = True
    verdict: Verdict = field(default_factory=Verdict)
    gaps: Sequence[str] = ()
    """What was not judged and why, where the rest was."""
    repeats: Sequence[str] = ()
    """Commands that repeat a wrong call without truestep."""
    trains: Sequence[Training] = ()

    @property
    def is_left_out(self) -> bool:
        """Whether the link, or a part of it, was not judged."""
        return bool(self.gaps) or (self.applies and self.outcome in ("unsupported", "error"))


def sort_link(name: str, judged: LinkVerdict, known: Sequence[KnownFailure], strict: bool) -> Link:
    """`known` are the entries for this link."""
    failures, excused = sort_out(in_order(judged.verdict.findings), known)
    warnings, also_excused = sort_out(in_order(judged.warnings.findings), known)
    excused += also_excused
    outcome: Outcome = "known" if excused else "passed"
    if failures or (strict and warnings):
        outcome = "failed"
    elif judged.unjudged or not judged.applies or (judged.gaps and not excused):
        outcome = "unsupported"
    for note in judged.warnings.notes:
        judged.verdict.note(note)
    summary = judged.unjudged or judged.summary
    applies, verdict, gaps = judged.applies, judged.verdict, judged.gaps
    found = failures, warnings, excused
    return Link(name, outcome, summary, *found, applies, verdict, gaps, trains=judged.trains)


def case_id(link: str, label: str = "") -> str:
    """`label` tells apart the scripts of one pytest run."""
    return f"{TARGET}::{link}[{label}]" if label else f"{TARGET}::{link}"


@dataclass(frozen=True)
class Watched:
    watch: Watch
    started: str
    seconds: float
    links: Mapping[str, Link]
    processes: Sequence[Process] = ()
    """The training processes of the first command."""
    logs: Sequence[Path] = ()
    remarks: Sequence[str] = ()
    set_aside: Sequence[SetAside] = ()
    trackers: str = ""
    """What the experiment trackers were told, in words."""
    is_complete: bool = True
    """False if truestep itself was stopped, or the job is still running."""
    timelines: Sequence[Timeline] = ()
    job_status: int = 0
    """How a guarded command ended. A signal's number is negative."""

    @property
    def lacking(self) -> list[str]:
        """The links that keep the script from being called sound, though they do not fail."""
        return [
            link.name
            for link in self.links.values()
            if link.outcome == "error"
            or (link.is_left_out and link.name not in self.watch.accepted_gaps)
        ]

    @property
    def status(self) -> Status:
        if any(link.outcome == "failed" for link in self.links.values()):
            return Status.FAILED
        return Status.BROKEN if self.lacking else Status.SOUND

    @property
    def steps_judged(self) -> int:
        if self.watch.budget:
            return sum(own.steps_judged for own in self.timelines)
        return max((process.steps for process in self.processes), default=0)

    @property
    def versions(self) -> dict[str, str]:
        return versions_of(self.processes)

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(name for process in self.processes for name in process.devices))


def cut_short(watch: Watch, why: str) -> Watched:
    """The verdict of a watch that did not come to its end."""
    links = {name: Link(name, "error", why) for name in watch.links}
    return Watched(watch, now(), 0.0, links, is_complete=False)


def versions_of(processes: Sequence[Process]) -> dict[str, str]:
    return {name: text for process in processes[::-1] for name, text in process.versions.items()}
