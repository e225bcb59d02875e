"""Operator tables and their differences, as text for a terminal and as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from truestep.findings.operators import WAYS
from truestep.results.operators.table import STATES, CellChange, OperatorTable, state_of
from truestep.results.storage.records import OperatorRow

SHORT = {**STATES, "known": "wrong (known)", "partly": "partly refused"}
"""A cell's words, where room is short."""


def type_name(dtype: str) -> str:
    return dtype or "any type"


def place_of(dtype: str, way: str) -> str:
    return type_name(dtype) + f", {way}" * (way != WAYS[0])


def cell(row: OperatorRow | None) -> str:
    if row is None:
        return "-"
    if row.worst is None:
        return SHORT[state_of(row)]
    return f"{SHORT[state_of(row)]} {row.worst:{',.0f' if 10 <= row.worst < 1e6 else '.2g'}}"


def _runs_on(table: OperatorTable) -> str:
    target = table.target
    return f"{target.description or target.backend}" + " [not hardware]" * (not target.hardware)


def _versions(table: OperatorTable) -> str:
    return ", ".join(f"{name} {version}" for name, version in table.target.versions.items())


def heading(table: OperatorTable) -> str:
    return f"{table.target.name} on {_runs_on(table)} ({_versions(table)})"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def text(table: OperatorTable) -> Iterator[str]:
    """The table, then what is wrong or refused, and last the counts, where a terminal ends."""
    yield heading(table)
    yield "A figure is the worst error over its limit, and a dash is not tried."
    lines = table.lines()
    yield from aligned(
        [["operator", *map(type_name, table.types), "layouts"]]
        + [
            [
                line.operator + f" ({line.way})" * (line.way != WAYS[0]),
                *map(cell, line.cells),
                " ".join(line.layouts),
            ]
            for line in lines
        ]
    )
    notes: dict[tuple[str, ...], list[str]] = {}
    for row in (row for line in lines for row in line.rows):
        if (state := state_of(row)) in ("wrong", "known", "refused", "partly"):
            told = (f"{row.operator}: {STATES[state]}", *_explanation(row))
            notes.setdefault(told, []).append(place_of(row.dtype, row.way))
    yield from [""] * bool(notes)
    for (first, *rest), places in notes.items():
        yield f"{first} in {'; '.join(places)}"
        yield from (f"  {line}" for line in rest)
    yield ""
    yield f"operators on {table.target.name}: {table.headline()}"


def _explanation(row: OperatorRow) -> list[str]:
    lines = [row.call or row.reason.strip().partition("\n")[0]]
    lines += [f"known failure: {row.known}"] * bool(row.known)
    lines += [f"repeat without truestep: {row.script}"] * bool(row.script)
    return list(filter(None, lines))


def changes_text(
    old: OperatorTable, new: OperatorTable, changes: Sequence[CellChange]
) -> Iterator[str]:
    yield f"A: {heading(old)}"
    yield f"B: {heading(new)}"
    grouped: dict[tuple[str, str, str, str], list[str]] = {}
    for change in sorted(changes, key=lambda change: not change.is_loss):
        why = next(iter(_explanation(change.row)), "") if change.row and change.is_loss else ""
        key = change.operator, SHORT[change.before], SHORT[change.after], why
        grouped.setdefault(key, []).append(place_of(change.dtype, change.way))
    rows = [[name, a, b, "; ".join(places), why] for (name, a, b, why), places in grouped.items()]
    yield from aligned([["operator", "A", "B", "types", ""], *rows] if rows else [])
    worse = {change.operator for change in changes if change.is_loss}
    differing, both = {change.operator for change in changes}, {*old.states, *new.states}
    yield f"of {len(both)} operators, {len(differing)} differ, and {len(worse)} are worse in B"


def table_csv(tables: Iterable[OperatorTable]) -> str:
    """One row for each cell, so that a spreadsheet can filter and pivot it."""
    titles = ["target", "runs_on", "versions", "operator", "type", "way", "status", *_DETAILS]
    rows: list[Sequence[object]] = [titles]
    for table in tables:
        where = (table.target.name, _runs_on(table), _versions(table))
        rows += [
            [*where, line.operator, dtype, line.way, STATES[state_of(row)], *_details(row)]
            for line in table.lines()
            for dtype, row in zip(table.types, line.cells)
            if row or dtype
        ]
    return _csv(rows)


def changes_csv(pairs: Iterable[tuple[OperatorTable, OperatorTable, Sequence[CellChange]]]) -> str:
    rows: list[Sequence[object]] = [
        ["a", "b", "operator", "type", "way", "status_a", "status_b", *(f"{d}_b" for d in _DETAILS)]
    ]
    for old, new, changes in pairs:
        rows += [
            [
                heading(old),
                heading(new),
                *c[:3],
                STATES[c.before],
                STATES[c.after],
                *_details(c.row),
            ]
            for c in changes
        ]
    return _csv(rows)


_DETAILS = ("calls", "error_over_limit", "layouts", "reason", "known_failure", "call", "script")


def _details(row: OperatorRow | None) -> Sequence[object]:
    if row is None:
        return [""] * len(_DETAILS)
    return row.calls, row.worst, " ".join(row.layouts), row.reason, row.known, row.call, row.script


def _csv(rows: Iterable[Sequence[object]]) -> str:
    def as_text(value: object) -> object:
        """A spreadsheet would run a text that begins as a formula does."""
        if not isinstance(value, str):
            return value
        line = " ".join(value.split())
        return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line

    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return file.getvalue()
