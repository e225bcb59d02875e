"""A run's results, gathered from its reports, and the file that holds them."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import truestep
from truestep.errors import SetupError
from truestep.planning.selection import Selection
from truestep.running.run import Run
from truestep.storage.known import KnownFailure
from truestep.storage.validity import mark_invalid

RESULTS_FORMAT = 1
_INTERNAL = ("backend", "graphs", "known_hit", "notes", "quiet", "settings")


class Results:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.started = datetime.datetime.now(datetime.timezone.utc)
        self.records: list[dict[str, Any]] = []
        self.backends: dict[str, dict[str, Any]] = {}
        self.lost_a_worker = False
        """An xdist worker died, and its case may have no record."""

    def add(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        if record["backend"]:
            self.backends.setdefault(record["target"], record["backend"])
        if record["outcome"] == "failed" or "throughput" in record:
            mark_invalid(self.records)

    def of(self, target: str) -> list[dict[str, Any]]:
        return [record for record in self.records if record["target"] == target]

    def unjudged_targets(self) -> list[str]:
        """Targets that had cases, none of which came to a verdict."""
        return [
            selection.name
            for selection in self.run.selections
            if (records := self.of(selection.name))
            and all(record["outcome"] in ("unsupported", "error") for record in records)
        ]

    def builds(self, target: str) -> int:
        return len({graph for record in self.of(target) for graph in record.get("graphs", ())})

    def notes(self, target: str) -> list[str]:
        scopes = [scope for scope in self.run.scopes if scope.selection.name == target]
        notes = [note for scope in scopes for note in scope.config.notes]
        notes += [note for record in self.of(target) for note in record.get("notes", ())]
        return list(dict.fromkeys(notes))

    def stale_known_failures(self, all_suites: bool) -> Iterator[str]:
        """Entries that now pass or match nothing.

        A plugin's patterns are broad, and a few cases may all lack the fault's trigger. So its
        entries are reported only when all suites ran, and none of them found that fault.
        """
        hit = {origin for record in self.records for origin in record.get("known_hit", ())}
        found = {entry.fault for entry in self.run.known if entry.origin in hit}
        for entry in self.run.known:
            is_users = entry in self.run.users_known
            if entry.origin in hit or (not is_users and (entry.fault in found or not all_suites)):
                continue
            records = [record for record in self.records if self._applies(entry, record)]
            covered = [record for record in records if entry.covers(record["id"])]
            if passed := [record["id"] for record in covered if record["outcome"] == "passed"]:
                yield f"a known failure now passes ({entry.origin}): {passed[0]}"
            elif not covered and (is_users or (records and self.run.settings.level == "full")):
                yield f"a known failure matches no case of this run ({entry.origin})"

    def _applies(self, entry: KnownFailure, record: dict[str, Any]) -> bool:
        versions = self.backends.get(record["target"], {}).get("versions", {})
        return entry.is_for(record["target"], record["config"]) and entry.holds_for(versions)

    def _target(self, selection: Selection) -> dict[str, Any]:
        backend = self.backends.get(selection.name, {})
        return {
            "name": selection.name,
            "backend": backend.get("name"),
            "hardware": backend.get("hardware", False),
            "description": backend.get("description"),
            "machine": backend.get("machine"),
            "versions": backend.get("versions", {}),
            "options": dict(selection.options),
            "configs": {
                config.name: {"from_stack": config.from_stack, "from_plugin": config.from_plugin}
                for config in selection.configs
            },
            "builds": self.builds(selection.name),
            "notes": self.notes(selection.name),
        }

    def data(self, complete: bool) -> dict[str, Any]:
        settings = self.run.settings
        cases = [{k: v for k, v in r.items() if k not in _INTERNAL} for r in self.records]
        return {
            "format": RESULTS_FORMAT,
            "truestep": truestep.__version__,
            "started": self.started.isoformat(timespec="seconds"),
            "complete": complete and not self.lost_a_worker,
            "level": settings.level,
            "seed": settings.seed,
            "targets": [self._target(selection) for selection in self.run.selections],
            "cases": sorted(cases, key=lambda case: case["id"]),
        }

    def write(self, path: Path, complete: bool) -> None:
        # Through a draft, so that an earlier file is never left half overwritten.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(json.dumps(self.data(complete), indent=1) + "\n", encoding="utf-8")
        draft.replace(path)


def check_writable(path: Path) -> None:
    """Fail before the run rather than after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(f"{path} cannot be written; give --truestep-json the path of a file")
