"""The operator tables as the page holds them: faults as text, and all cells for its script."""

from __future__ import annotations

from collections.abc import Iterable

from truestep.results.operators import forms
from truestep.results.operators.table import STATES, OperatorTable, state_of
from truestep.results.storage.records import OperatorRow


def faults(table: OperatorTable) -> list[tuple[OperatorRow, list[str]]]:
    """Each wrong call, the new ones first, with the types that it stands for."""
    found: dict[tuple[str, str, str], tuple[OperatorRow, list[str]]] = {}
    for row in sorted(table.rows, key=lambda row: (bool(row.known), row.operator)):
        if row.status == "wrong":
            _, places = found.setdefault((row.operator, row.call, row.known), (row, []))
            places.append(forms.place_of(row.dtype, row.way))
    return list(found.values())


def for_script(tables: Iterable[OperatorTable]) -> dict[str, object]:
    """The data of operators.js. Texts repeat in thousands of cells, so each has a number."""
    texts: dict[str, int] = {"": 0}
    states = list(STATES)

    def cell(row: OperatorRow | None) -> object:
        if row is None:
            return 0
        worst = None if row.worst is None else float(f"{row.worst:.2g}")
        own = (" ".join(row.layouts), row.reason.strip().partition("\n")[0])
        numbers = (texts.setdefault(text, len(texts)) for text in own)
        return [states.index(state_of(row)), row.calls, worst, *numbers]

    listed = [
        {
            "target": table.target.name,
            "types": list(map(forms.type_name, table.types)),
            "lines": [
                [k.operator, k.way, states.index(table.states[k.operator]), *map(cell, k.cells)]
                for k in table.lines()
            ],
        }
        for table in tables
    ]
    words = [[state, forms.SHORT[state]] for state in states]
    return {"tables": listed, "texts": list(texts), "states": words} if listed else {}
