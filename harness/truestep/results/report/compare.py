"""What changed between two results files, as before and after an upgrade."""

from __future__ import annotations

from collections.abc import Iterator

from truestep.results.operators.table import changes, tables_of
from truestep.results.report import words
from truestep.results.report.changes import CHANGES, LOST_PASSES, change_of
from truestep.results.storage.records import CaseRecord, RunRecord, differences

_MOST_LISTED = 20


class Comparison:
    def __init__(self, old: RunRecord, new: RunRecord) -> None:
        self.old, self.new = old, new
        self.changes: dict[str, list[CaseRecord]] = {}
        before, now = ({case.id: case for case in run.cases} for run in (old, new))
        self.shared = len(before.keys() & now.keys())
        for name in sorted({*before, *now}, key=words.natural):
            outcomes = (run[name].outcome if name in run else None for run in (before, now))
            if change := change_of(*outcomes):
                self.changes.setdefault(change, []).append(now.get(name) or before[name])
        old_tables = tables_of(old)
        # A refusal fails no case, so only the tables show it.
        self.refused = list(
            dict.fromkeys(
                f"{change.operator} on {name}"
                for name, table in tables_of(new).items()
                if name in old_tables
                for change in changes(old_tables[name], table)
                if change.before == "right" and change.after in ("refused", "partly")
            )
        )

    @property
    def is_regression(self) -> bool:
        """Whether a case that passed is worse now, or may be.

        A new run that stopped early, or shares no case with the old, has not shown otherwise.
        """
        lost = [case for case in self.changes.get("missing", ()) if case.outcome == "passed"]
        cut_short = bool(lost) and not (self.new.complete and self.shared)
        return (
            cut_short or bool(self.refused) or any(change in self.changes for change in LOST_PASSES)
        )

    def lines(self, everything: bool) -> Iterator[str]:
        return map(words.one_line, self._lines(everything))

    def _lines(self, everything: bool) -> Iterator[str]:
        yield from self._what_ran()
        for change in dict.fromkeys((*LOST_PASSES, *CHANGES)):
            cases = self.changes.get(change, [])
            if not cases:
                continue
            yield ""
            yield f"{CHANGES[change].lower()}: {len(cases)}"
            shown = cases if everything or change in LOST_PASSES else cases[:_MOST_LISTED]
            for case in shown:
                yield f"  {case.id}"
                if change in (*LOST_PASSES, "failing"):
                    why = filter(None, (words.first_line(case), words.cause(case)))
                    yield from (f"      {line}" for line in why)
            if len(shown) < len(cases):
                yield f"  and {len(cases) - len(shown)} more (--all lists them)"
        if self.refused:
            yield ""
            yield f"operators that were right and are refused: {len(self.refused)}"
            yield from (f"  {name}" for name in self.refused)
        counts = [
            f"{len(self.changes.get(name, ()))} {name}" for name in ("broke", "dropped", "fixed")
        ]
        if listed := self.changes.get("listed"):
            counts.insert(2, words.count(len(listed), "known failure") + " now")
        yield ""
        yield f"{', '.join(counts)}, of {self.shared} cases in both runs"

    def _what_ran(self) -> Iterator[str]:
        before, now = self.old.targets_by_name(), self.new.targets_by_name()
        for name in {**before, **now}:
            if name not in before or name not in now:
                yield f"{name}: only in the {'old' if name in before else 'new'} run"
                continue
            old, new = (
                {"backend": t.backend, **t.versions, **t.options} for t in (before[name], now[name])
            )
            stand_in = "" if now[name].hardware else f" [{now[name].backend}]"
            differ = ", ".join(differences(old, new, "->"))
            yield f"{name}{stand_in}: {differ or 'the same versions'}"
        if self.old.level != self.new.level:
            yield f"level: {self.old.level} -> {self.new.level}"
        if self.old.seed != self.new.seed:
            yield f"seed: {self.old.seed} -> {self.new.seed}"
        for age, run in (("old", self.old), ("new", self.new)):
            if not run.complete:
                yield f"the {age} run stopped early"
