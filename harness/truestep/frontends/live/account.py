"""The account of a run while it lasts: its cases so far, and what follows from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

import truestep
from truestep.frontends.live.asked import Narrowing, asked_of, lists_in
from truestep.frontends.live.stale import for_other_releases, stale_known_failures
from truestep.results.operators.required import read_required
from truestep.results.operators.table import rows_of
from truestep.results.report.gaps import Balance, balance
from truestep.results.storage.records import (
    Features,
    LiveCase,
    RunRecord,
    TargetRecord,
    mark_invalid,
    now,
)
from truestep.runs.planning.selection import Selection
from truestep.runs.running.run import Run
from truestep.target import Backend


class Account:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.started = now()
        self.records: list[LiveCase] = []
        self.watched: list[RunRecord] = []
        """The results of each script that a test has watched."""
        self.backends: dict[str, Backend] = {}
        self.lost_a_worker = False
        """Whether an xdist worker died, so that its case may have no record."""
        self.balance: Balance | None = None
        """What was asked against what was judged, once the run has ended."""
        self.required = [need for path in lists_in(run.settings) for need in read_required(path)]
        self._narrowed: tuple[str, ...] = ()

    def settle(self, narrowing: Narrowing, is_stopped: bool) -> Balance:
        self._narrowed = narrowing.means
        asked = asked_of(self.run, narrowing, is_stopped, self.required)
        self.balance = balance(asked, self.records)
        return self.balance

    def add(self, record: LiveCase) -> None:
        self.records.append(record)
        if record.backend:
            self.backends.setdefault(record.target, record.backend)
        if record.outcome == "failed" or record.throughput:
            mark_invalid(self.records)

    def of(self, target: str) -> list[LiveCase]:
        return [record for record in self.records if record.target == target]

    def caveats(self, target: str) -> dict[str, str]:
        """The caveats of the configurations that ran. Those that share one are named together."""
        ran = {record.config for record in self.of(target) if record.has_verdict}
        configs = (scope.config for scope in self.run.scopes if scope.selection.name == target)
        names: dict[str, list[str]] = {}
        for config in (config for config in configs if config.caveat and config.name in ran):
            names.setdefault(config.caveat, []).append(config.name)
        return {", ".join(sharing): caveat for caveat, sharing in names.items()}

    def builds(self, target: str) -> int:
        return len({graph for record in self.of(target) for graph in record.graphs})

    def notes(self, target: str) -> list[str]:
        scopes = [scope for scope in self.run.scopes if scope.selection.name == target]
        notes = [note for scope in scopes for note in scope.config.notes]
        notes += [f"in {config}, {caveat}" for config, caveat in self.caveats(target).items()]
        notes += [note for record in self.of(target) for note in record.notes]
        return list(dict.fromkeys(notes))

    def stale_known_failures(self, all_suites: bool) -> Iterator[str]:
        yield from stale_known_failures(self.run, self.records, self.backends, all_suites)
        yield from for_other_releases(self.run, self.records, self.backends)

    def _target(self, selection: Selection) -> TargetRecord:
        target = TargetRecord.of(selection.name, self.backends.get(selection.name))
        target.options = dict(selection.options)
        target.configs = {c.name: Features(c.from_stack, c.from_plugin) for c in selection.configs}
        target.builds, target.notes = self.builds(target.name), tuple(self.notes(target.name))
        return target

    @property
    def are_scripts_sound(self) -> bool:
        outcomes = {case.outcome for script in self.watched for case in script.cases}
        is_short = any(gap.blocks for script in self.watched for gap in script.gaps)
        return not (is_short or outcomes & {"failed", "error"})

    def results(self, complete: bool) -> RunRecord:
        run = self.of_targets(complete)
        if not self.watched:
            return run
        if not (self.records or self.balance):  # no target was meant
            run.targets, run.level, run.seed = [], None, None
        scripts = sorted(self.watched, key=lambda script: script.cases[0].id)
        run.targets.append(_as_one([script.targets[0] for script in scripts]))
        run.judged += tuple(name for script in scripts for name in script.judged)
        run.gaps = run.gaps + [gap for script in scripts for gap in script.gaps]
        run.cases += [case for script in scripts for case in script.cases]
        run.scripts = [own for script in scripts for own in script.scripts]
        return run

    def of_targets(self, complete: bool) -> RunRecord:
        """The run's results without the watched scripts."""
        return RunRecord(
            truestep=truestep.__version__,
            started=self.started,
            complete=complete and not self.lost_a_worker,
            level=self.run.settings.level,
            seed=self.run.settings.seed,
            narrowed=self._narrowed,
            judged=tuple(sorted(self.balance.judged)) if self.balance else (),
            gaps=self.balance.gaps if self.balance else [],
            targets=[self._target(selection) for selection in self.run.selections],
            cases=sorted((record.stored() for record in self.records), key=lambda case: case.id),
            operators={
                s.name: rows for s in self.run.selections if (rows := rows_of(self.of(s.name)))
            },
        )


def _as_one(scripts: Sequence[TargetRecord]) -> TargetRecord:
    started = [script for script in scripts if script.backend] or scripts[:1]
    return replace(
        started[0],
        description="; ".join(dict.fromkeys(script.description or "" for script in started)),
        versions={name: text for script in started for name, text in script.versions.items()},
        notes=tuple(note for script in scripts for note in script.notes),
    )
