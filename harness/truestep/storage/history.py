"""The history: a folder with one JSON file for each night and for each acceptance.

Files are only ever added, each under a name of its own, so writers need no lock.
"""

from __future__ import annotations

import datetime
import json
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import SetupError
from truestep.report import words
from truestep.report.digest import Record, stopped_targets, targets_of
from truestep.storage.files import check_writable, read_run, started, write_whole
from truestep.userfiles import read_user_file

ACCEPTANCE_FORMAT = 1
# A night on which everything fails must not swell the history.
_MOST_DETAILED, _MOST_FINDINGS = 50, 20


class Series(NamedTuple):
    """One case on one kind of machine and backend."""

    id: str
    backend: str | None
    hardware: bool
    machine: str | None

    @classmethod
    def of(cls, case_id: str, target: Record) -> Series:
        hardware = bool(target.get("hardware"))
        return cls(case_id, target.get("backend"), hardware, target.get("machine"))


class Acceptance(NamedTuple):
    night: str
    """The name of the night on which the accepted state began."""
    note: str


class Night:
    """What later nights need to know of a run."""

    def __init__(self, name: str, run: dict[str, Any]) -> None:
        self.name, self.started = name, started(run)
        self.targets, self.stopped = targets_of(run), set(stopped_targets(run))
        self.common = {key: run.get(key) for key in ("truestep", "level", "seed")}
        self.outcomes: dict[str, dict[str, str]] = {name: {} for name in self.targets}
        self.benchmarks: dict[Series, Record] = {}
        for case in run["cases"]:
            self.outcomes[case["target"]][sys.intern(case["id"])] = sys.intern(case["outcome"])
            if case.get("throughput"):
                self.benchmarks[Series.of(case["id"], self.targets[case["target"]])] = case

    def setup(self, target: str) -> dict[str, Any]:
        own = self.targets[target]
        place = {key: own.get(key) for key in ("backend", "machine")}
        return {**place, **own["versions"], **(own.get("options") or {}), **self.common}

    def differences(self, later: Night, target: str) -> tuple[str, ...]:
        old, new = self.setup(target), later.setup(target)
        return tuple(
            f"{key} {old.get(key, 'none')} → {new.get(key, 'none')}"
            for key in {**old, **new}
            if old.get(key) != new.get(key)
        )


@dataclass
class Past:
    nights: list[Night] = field(default_factory=list)
    last_run: dict[str, Any] | None = None
    accepted: dict[Series, Acceptance] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def append(self, name: str, run: dict[str, Any]) -> None:
        self.nights.append(Night(name, run))
        self.last_run = run


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def check_writable(self) -> None:
        check_writable(self.folder / "nights" / "night", "--history")

    def read(self, most_nights: int) -> Past:
        """A damaged file is skipped with a warning, and left as it is."""
        past = Past()
        for path in self._files("nights")[-most_nights:]:
            try:
                past.append(path.stem, read_run(path))
            except SetupError as error:
                past.warnings.append(f"a night is skipped: {error}")
        for path in self._files("accepted"):
            try:
                past.accepted.update(_read_acceptance(path))
            except SetupError as error:
                past.warnings.append(f"an acceptance is skipped: {error}")
        return past

    def add(self, night: dict[str, Any]) -> str:
        """Store what `trimmed` gave, one case to a line, and return its name."""
        head = json.dumps({key: value for key, value in night.items() if key != "cases"})
        cases = ",\n".join(json.dumps(case, separators=(",", ":")) for case in night["cases"])
        return self._add("nights", f'{head[:-1]}, "cases": [\n{cases}\n]}}\n')

    def accept(self, nights: dict[Series, str], note: str) -> None:
        entries = [{**series._asdict(), "night": night} for series, night in nights.items()]
        data = {"format": ACCEPTANCE_FORMAT, "note": note, "accepted": entries}
        self._add("accepted", json.dumps(data, indent=1) + "\n")

    def _files(self, kind: str) -> list[Path]:
        return sorted((self.folder / kind).glob("[!.]*.json"))

    def _add(self, kind: str, text: str) -> str:
        now = datetime.datetime.now(datetime.timezone.utc)
        path = self.folder / kind / f"{now:%Y-%m-%dT%H%M%S.%f}Z-{secrets.token_hex(3)}.json"
        check_writable(path, "--history")
        write_whole(path, text)
        return path.stem


def trimmed(run: dict[str, Any]) -> dict[str, Any]:
    """Still a results file, with only what a report shows."""
    cases, detailed = [], 0
    for case in run["cases"]:
        keys = ["id", "target", "outcome", "reason", "throughput", "curves"]
        extra = {}
        if case["outcome"] in ("failed", "error"):
            detailed += case["outcome"] == "failed"
            is_detailed = detailed <= _MOST_DETAILED
            keys = [*keys, "rerun", "layers"] if is_detailed else [*keys[:-1], "rerun"]
            findings = words.worst_first(case)
            kept = findings[: _MOST_FINDINGS if is_detailed else 1]
            extra = {"findings": kept, "more_findings": len(findings) - len(kept)}
        cases.append({**{key: case[key] for key in keys if case.get(key)}, **extra})
    return {**run, "cases": cases}


def _read_acceptance(path: Path) -> dict[Series, Acceptance]:
    try:
        data = json.loads(read_user_file(path, "acceptance", 64 << 20))
        if data["format"] != ACCEPTANCE_FORMAT:
            raise SetupError(f"{path} has format {data['format']}; upgrade truestep to read it")
        note = str(data.get("note") or "")
        return {
            Series.of(entry["id"], entry): Acceptance(str(entry["night"]), note)
            for entry in data["accepted"]
        }
    except (ValueError, KeyError, TypeError, RecursionError):
        raise SetupError(f"{path} is damaged; run 'truestep accept' again") from None
