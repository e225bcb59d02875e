"""The history: a folder with one JSON file for each night and for each acceptance.

Files are only ever added, each under a name of its own, so writers need no lock.
"""

from __future__ import annotations

import dataclasses
import datetime
import json
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from truestep.errors import SetupError
from truestep.results.storage.files import check_writable, write_whole
from truestep.results.storage.records import (
    CaseRecord,
    JobRecord,
    Outcome,
    RunRecord,
    ScriptRecord,
    TargetRecord,
    differences,
)
from truestep.results.storage.results import (
    pack_operators,
    plain,
    plain_case,
    plain_head,
    read_json,
    read_run,
    without_secrets,
)
from truestep.results.storage.secrets import Secrets

ACCEPTANCE_FORMAT = 1
# A night on which everything fails must not swell the history.
_MOST_DETAILED, _MOST_FINDINGS = 50, 20
_KEPT = (
    *("id", "target", "outcome", "reason", "stage", "cause", "throughput", "curves"),
    *("rerun", "bundle", "layers", "warnings", "not_judged", "operators", "operators_not_judged"),
)
_KEPT_OF_FAILURES = ("hint", "recurrence", "findings", "more_findings")


class Series(NamedTuple):
    """One case on one kind of machine and backend."""

    id: str
    backend: str | None
    hardware: bool
    machine: str | None

    @classmethod
    def of(cls, case_id: str, target: TargetRecord) -> Series:
        return cls(case_id, target.backend, target.hardware, target.machine)

    def of_memory(self) -> Series:
        """The series of the same benchmark's peak memory, which is accepted by itself."""
        return self._replace(id=f"{self.id} memory")


class _AcceptedSeries(Struct, kw_only=True):
    id: str
    backend: str | None = None
    hardware: bool = False
    machine: str | None = None
    night: str


class Retired(Struct, frozen=True):
    """A job, target or case that is no longer expected, unless it runs again."""

    night: str
    """The name of the last night that ran it."""
    name: str = ""
    """The name of the retired target or case. Empty for the whole job."""


class _AcceptanceFile(Struct, kw_only=True):
    format: int
    note: str = ""
    accepted: list[_AcceptedSeries]
    retired: list[Retired] = []


class Acceptance(NamedTuple):
    night: str
    """The name of the night on which the accepted state began."""
    note: str


class Night:
    """What later nights need to know of a run."""

    def __init__(self, name: str, run: RunRecord) -> None:
        self.name, self.started = name, run.start()
        self.level, self.complete = run.level, run.complete
        self.job = run.job or _job_of(run)
        head = replace(run, cases=[], gaps=[], scripts=[], operators={})
        self.targets = without_secrets(head).targets_by_name()
        self.stopped = set(run.stopped_targets())
        self.common = {"truestep": run.truestep or None, "level": run.level, "seed": run.seed}
        self.outcomes: dict[str, dict[str, Outcome]] = {name: {} for name in self.targets}
        self.benchmarks: dict[Series, CaseRecord] = {}
        for case in run.cases:
            self.outcomes[case.target][sys.intern(case.id)] = case.outcome
            if case.throughput:
                self.benchmarks[Series.of(case.id, self.targets[case.target])] = case

    def setup(self, target: str) -> dict[str, object]:
        own = self.targets[target]
        place = {"backend": own.backend, "machine": own.machine}
        return {**place, **own.versions, **own.options, **self.common}

    def differences(self, later: Night, target: str) -> tuple[str, ...]:
        return tuple(differences(self.setup(target), later.setup(target), "→"))


def _job_of(run: RunRecord) -> JobRecord:
    """Infer the job of an older night, which does not say which passes it had."""
    timed = (case.throughput or case.id.startswith("throughput::") for case in run.cases)
    return JobRecord(only="benchmarks" if run.cases and all(timed) else "")


@dataclass
class Past:
    folder: Path
    nights: list[Night] = field(default_factory=list)
    last_run: RunRecord | None = None
    accepted: dict[Series, Acceptance] = field(default_factory=dict)
    retired: set[Retired] = field(default_factory=set)
    unread: list[str] = field(default_factory=list)
    """The names of the nights that are damaged, or of a newer format."""
    warnings: list[str] = field(default_factory=list)
    seen: set[Path] = field(default_factory=set)

    def append(self, name: str, run: RunRecord) -> None:
        self.nights.append(Night(name, run))
        self.last_run = run

    def run_of(self, night: Night) -> RunRecord:
        if night is self.nights[-1] and self.last_run:
            return without_secrets(self.last_run)
        return without_secrets(read_run(self.folder / "nights" / f"{night.name}.json"))

    def is_retired(self, night: Night, name: str = "") -> bool:
        return Retired(night.name, name) in self.retired


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def check_writable(self) -> None:
        check_writable(self.folder / "nights" / "night", "--history")

    def parts(self) -> list[Path]:
        """The folders whose files are never replaced."""
        return [self.folder / "nights", self.folder / "accepted"]

    def read(self, most_nights: int, past: Past | None = None) -> Past:
        """Add to `past` what it lacks. A damaged file is skipped with a warning, and left."""
        past = past or Past(self.folder)
        nights, acceptances = self._files("nights")[-most_nights:], self._files("accepted")
        for path in (path for path in nights if path not in past.seen):
            try:
                past.append(path.stem, read_run(path))
            except SetupError as error:
                past.unread.append(path.stem)
                past.warnings.append(f"a night is skipped: {error}")
        for path in (path for path in acceptances if path not in past.seen):
            try:
                _read_acceptance(path, past)
            except SetupError as error:
                past.warnings.append(f"an acceptance is skipped: {error}")
        past.seen.update(nights, acceptances)
        return past

    def add(self, run: RunRecord) -> str:
        """Store what a report shows of the run, one case to a line, and return the night's name."""
        packed = {"packed_operators": pack_operators(run)} if run.operators else {}
        # A target's table has the counts of its cases.
        own = [replace(c, operators=None) if c.target in run.operators else c for c in run.cases]
        head = json.dumps(plain_head(replace(run, scripts=list(map(_brief, run.scripts)))) | packed)
        gaps = {gap.name for gap in run.gaps}
        cases = ",\n".join(_line(case, case.id in gaps) for case in _trimmed(own))
        return self._add("nights", f'{head[:-1]}, "cases": [\n{cases}\n]}}\n')

    def accept(self, nights: dict[Series, str], note: str, retired: Sequence[Retired] = ()) -> None:
        entries = [_AcceptedSeries(**s._asdict(), night=night) for s, night in nights.items()]
        file = _AcceptanceFile(
            format=ACCEPTANCE_FORMAT,
            note=Secrets().mask(note),
            accepted=entries,
            retired=list(retired),
        )
        self._add("accepted", json.dumps(plain(file), indent=1) + "\n")

    def _files(self, kind: str) -> list[Path]:
        return sorted((self.folder / kind).glob("[!.]*.json"))

    def _add(self, kind: str, text: str) -> str:
        path = self.folder / kind / f"{new_name()}.json"
        check_writable(path, "--history")
        write_whole(path, text)
        return path.stem


def new_name() -> str:
    """A new name for a file of the history. Names sort by time."""
    now = datetime.datetime.now(datetime.timezone.utc)
    return f"{now:%Y-%m-%dT%H%M%S.%f}Z-{secrets.token_hex(3)}"


def _brief(script: ScriptRecord) -> ScriptRecord:
    """A script with the totals of its jobs, and without their looks and curves."""
    jobs = (dataclasses.replace(job, looks=(), losses=(), rates=()) for job in script.timelines)
    return replace(script, timelines=tuple(jobs))


def _trimmed(cases: Sequence[CaseRecord]) -> Iterator[CaseRecord]:
    detailed = 0
    for case in cases:
        if case.outcome not in ("failed", "error"):
            rerun = case.rerun if case.throughput else None
            yield replace(case, findings=(), more_findings=None, layers=None, rerun=rerun)
            continue
        detailed += case.outcome == "failed"
        is_detailed = detailed <= _MOST_DETAILED
        kept = tuple(case.worst_first()[: _MOST_FINDINGS if is_detailed else 1])
        more = (case.more_findings or 0) + len(case.findings) - len(kept)
        short = replace(case, findings=kept, more_findings=more, hint=case.likely_cause)
        yield short if is_detailed else replace(short, layers=None, curves=None)


def _line(case: CaseRecord, has_a_gap: bool) -> str:
    data = plain_case(case)
    # The count tells a link that was judged in part from one that was not judged.
    kept = {key: data[key] for key in (*_KEPT, *["judged"] * has_a_gap) if data.get(key)}
    if case.more_findings is not None:
        kept.update({key: data[key] for key in _KEPT_OF_FAILURES})
    return json.dumps(kept, separators=(",", ":"))


def _read_acceptance(path: Path, past: Past) -> None:
    cure = "run 'truestep accept' again"
    file = read_json(path, "an acceptance", _AcceptanceFile, ACCEPTANCE_FORMAT, cure)
    past.retired.update(file.retired)
    past.accepted |= {
        Series(e.id, e.backend, e.hardware, e.machine): Acceptance(e.night, file.note)
        for e in file.accepted
    }
