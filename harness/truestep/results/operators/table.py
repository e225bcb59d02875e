"""A target's table of operator by type, and how two tables differ."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from truestep.findings import Finding
from truestep.findings.operators import WAYS, tally
from truestep.results.storage.records import (
    CaseRecord,
    LiveCase,
    OperatorRow,
    RunRecord,
    TargetRecord,
)
from truestep.results.storage.results import operators_in

STATES = {
    "wrong": "wrong",
    "known": "wrong, as a known failure",
    "refused": "refused",
    "partly": "right, but some calls refused",
    "right": "right",
    "not_judged": "not judged",
    "not_tried": "not tried",
}
"""What a cell can say. An operator as a whole has the first of these that any of its cells has."""
TRAINING_TYPES = ("float32", "bfloat16", "float16")
NO_TYPE = ""
"""The type of a row that comes from a finding, or from a file that kept no types."""


def state_of(row: OperatorRow | None) -> str:
    if row is None:
        return "not_tried"
    if row.status == "wrong":
        return "known" if row.known else "wrong"
    if row.status == "right":
        return "partly" if row.is_partly_refused else "right"
    return row.status if row.status in STATES else "not_judged"


def worst_state(rows: Iterable[OperatorRow]) -> str:
    return min(map(state_of, rows), key=list(STATES).index, default="not_tried")


def operator_of(finding: Finding) -> str:
    return finding.operator or (finding.tensor if finding.stage == "operator" else "")


def _joined(rows: Iterable[OperatorRow]) -> list[OperatorRow]:
    # The first wrong row speaks for a cell, so a known failure must not come before a new one.
    ordered = sorted(rows, key=lambda row: (bool(row.known), not row.script, row.case))
    return cast("list[OperatorRow]", tally(ordered))


def rows_of(cases: Iterable[LiveCase]) -> list[OperatorRow]:
    rows = _joined(row for case in cases for row in case.tried)
    placed = {row.operator for row in rows if row.dtype and state_of(row) == "wrong"}
    return [row for row in rows if row.dtype or row.operator not in placed]


def with_findings(rows: Sequence[OperatorRow], cases: Sequence[CaseRecord]) -> list[OperatorRow]:
    """The rows, and one for each operator that the cases name and the rows do not.

    Older files and `watch` keep only counts and findings.
    """
    wrong = {row.operator for row in rows if state_of(row) == "wrong"}
    known = {row.operator for row in rows if state_of(row) == "known"}
    listed, more = {row.operator for row in rows}, []
    for case in cases:
        for name, calls in (case.operators or {}).items():
            if name not in listed:
                more.append(OperatorRow(name, NO_TYPE, "right", calls=calls))
        for name, why in (case.operators_not_judged or {}).items():
            if not rows:
                more.append(OperatorRow(name, NO_TYPE, "not_judged", reason=why))
        for finding in case.findings:
            name, is_known = operator_of(finding), case.outcome == "known"
            # A failed case's findings include those that a known failure excused.
            is_excused = name in known and (is_known or finding.stage == "operator")
            if name and name not in wrong and not is_excused:
                call = f"{name} {finding.detail}" if finding.stage == "operator" else finding.hint
                row = OperatorRow(name, NO_TYPE, "wrong", call=call, case=case.id)
                more.append(dataclasses.replace(row, known=case.reason * is_known))
    return [*rows, *_joined(more)]


class TableLine(NamedTuple):
    operator: str
    way: str
    cells: list[OperatorRow | None]
    """One for each of the table's types."""

    @property
    def rows(self) -> list[OperatorRow]:
        return [row for row in self.cells if row]

    @property
    def layouts(self) -> list[str]:
        return sorted({layout for row in self.rows for layout in row.layouts})


@dataclasses.dataclass
class OperatorTable:
    target: TargetRecord
    rows: list[OperatorRow]

    @functools.cached_property
    def types(self) -> list[str]:
        """The types of training, and then the others from the commonest on."""
        counts = collections.Counter(row.dtype for row in self.rows)
        others = sorted(counts, key=lambda name: (name == NO_TYPE, -counts[name], name))
        return list(dict.fromkeys([*TRAINING_TYPES, *others])) if any(counts) else [NO_TYPE]

    @functools.cached_property
    def states(self) -> dict[str, str]:
        """The state of each operator as a whole."""
        own: dict[str, list[OperatorRow]] = collections.defaultdict(list)
        for row in self.rows:
            own[row.operator].append(row)
        return {name: worst_state(own[name]) for name in sorted(own)}

    def having(self, state: str) -> list[str]:
        return [name for name, own in self.states.items() if own == state]

    @property
    def counts(self) -> dict[str, int]:
        counts = collections.Counter(self.states.values())
        return {state: counts[state] for state in STATES if counts[state]}

    @property
    def judged(self) -> set[str]:
        return {row.operator for row in self.rows if row.status in ("right", "wrong")}

    def lines(self) -> list[TableLine]:
        """A line for each operator and way, with the operators that are not right first."""
        cells = {row.key: row for row in self.rows}
        states, ways = list(STATES), list(dict.fromkeys([*WAYS, *(row.way for row in self.rows)]))
        keys = sorted(
            {(row.operator, row.way) for row in self.rows},
            key=lambda key: (states.index(self.states[key[0]]), key[0], ways.index(key[1])),
        )
        return [
            TableLine(name, way, [cells.get((name, dtype, way)) for dtype in self.types])
            for name, way in keys
        ]

    def headline(self) -> str:
        calls, target = sum(row.calls for row in self.rows), self.target
        counts = "; ".join(f"{count} {STATES[state]}" for state, count in self.counts.items())
        label = f" [{target.backend}, not hardware]" * (not target.hardware)
        return f"{calls:,} calls of {len(self.judged)} were judged: {counts}{label}"


def tables_of(run: RunRecord) -> dict[str, OperatorTable]:
    """The table of each target that has one."""
    stored, tables = operators_in(run), {}
    for target in run.targets:
        cases = [case for case in run.cases if case.target == target.name]
        if rows := with_findings(stored.get(target.name, []), cases):
            tables[target.name] = OperatorTable(target, rows)
    return tables


class CellChange(NamedTuple):
    operator: str
    dtype: str
    way: str
    before: str
    after: str
    row: OperatorRow | None
    """The cell as it is in the second table."""

    @property
    def is_loss(self) -> bool:
        """Whether the second table promises less, or has a fault that the first has not."""
        is_wrong = self.after in ("wrong", "known") and self.before not in ("wrong", "known")
        was_right = self.before in ("right", "partly") and self.after != "right"
        return is_wrong or was_right


def changes(old: OperatorTable, new: OperatorTable) -> Iterator[CellChange]:
    """The cells that differ. If either table has no types, whole operators are compared."""
    has_types = [NO_TYPE] not in (old.types, new.types)

    def cells(table: OperatorTable) -> dict[tuple[str, str, str], OperatorRow]:
        if has_types:
            return {row.key: row for row in table.rows}
        whole = (dataclasses.replace(row, dtype=NO_TYPE, way=WAYS[0]) for row in table.rows)
        return {row.key: row for row in _joined(whole)}

    before, after = cells(old), cells(new)
    for key in sorted(before.keys() | after.keys()):
        was, now = state_of(before.get(key)), state_of(after.get(key))
        if was != now:
            yield CellChange(*key, was, now, after.get(key))
