"""The verdict on a script: its links, with the known failures set aside, and the exit status."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truestep.findings import Finding, Verdict, in_order
from truestep.protocol.watched import LinkVerdict, Process
from truestep.storage.known import KnownFailure
from truestep.storage.records import Outcome
from truestep.watcher.request import TARGET, Watch

_CENTRAL = ("combine", "update")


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
    known: Sequence[tuple[Finding, KnownFailure]] = ()
    applies: bool = True
    verdict: Verdict = field(default_factory=Verdict)
    scripts: Sequence[Path] = ()

    @property
    def is_left_out(self) -> bool:
        return self.applies and self.outcome in ("unsupported", "error")


def sort_link(name: str, judged: LinkVerdict, known: Sequence[KnownFailure], strict: bool) -> Link:
    """`known` are the entries for this link."""
    excused: list[tuple[Finding, KnownFailure]] = []

    def unexpected(verdict: Verdict) -> list[Finding]:
        pairs = [
            (finding, next((entry for entry in known if entry.expects(finding)), None))
            for finding in in_order(verdict.findings)
        ]
        excused.extend((finding, entry) for finding, entry in pairs if entry)
        return [finding for finding, entry in pairs if not entry]

    failures, warnings = unexpected(judged.verdict), unexpected(judged.warnings)
    outcome: Outcome = "known" if excused else "passed"
    if failures or (strict and warnings):
        outcome = "failed"
    elif judged.unjudged or not judged.applies:
        outcome = "unsupported"
    for note in judged.warnings.notes:
        judged.verdict.note(note)
    summary = judged.unjudged or judged.summary
    return Link(name, outcome, summary, failures, warnings, excused, judged.applies, judged.verdict)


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
    """Those of the first command."""
    logs: Sequence[Path] = ()
    remarks: Sequence[str] = ()

    @property
    def needed(self) -> tuple[str, ...]:
        """The links without which the script is not called sound."""
        return (*_CENTRAL, *self.watch.comparisons)

    @property
    def lacking(self) -> list[str]:
        return [name for name in self.needed if self.links[name].outcome in _WITHOUT_VERDICT]

    @property
    def status(self) -> Status:
        outcomes = {link.outcome for link in self.links.values()}
        if "failed" in outcomes:
            return Status.FAILED
        return Status.BROKEN if self.lacking or "error" in outcomes else Status.SOUND

    @property
    def versions(self) -> dict[str, str]:
        return versions_of(self.processes)

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(name for process in self.processes for name in process.devices))


_WITHOUT_VERDICT = ("unsupported", "error")


def versions_of(processes: Sequence[Process]) -> dict[str, str]:
    return {name: text for process in processes[::-1] for name, text in process.versions.items()}
