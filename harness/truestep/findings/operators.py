"""What became of the calls of each operator in each type: the rows of the operator table."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Iterable

STATUSES = ("not_judged", "refused", "right", "wrong")
"""From the least telling to the most. A row has the most telling of its calls."""
WAYS = ("eager", "compiled", "symbolic")
"""An operator is called by itself, or built by the target's compiler for fixed or any sizes."""


@dataclass(frozen=True)
class Tried:
    """The calls of one operator, in one type and one of `WAYS`."""

    operator: str
    """Its name without the overload, such as `aten.mm`."""
    dtype: str
    status: str
    way: str = "eager"
    calls: int = 0
    """How many calls were judged."""
    worst: float | None = None
    """The largest error over its limit. None if a wrong result has no such measure."""
    layouts: tuple[str, ...] = ()
    """The kinds of input among the judged calls, such as `transposed` or `empty`."""
    reason: str = ""
    """Why some or all of its calls were refused, or were not judged."""
    is_partly_refused: bool = False
    """Whether the target refused some calls, and others were judged."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.operator, self.dtype, self.way

    def joined(self, other: Tried) -> Tried:
        lesser, main = sorted((other, self), key=lambda row: STATUSES.index(row.status))
        measured = [row.worst for row in (main, lesser) if row.status == main.status]
        is_partly = lesser.is_partly_refused or lesser.status == "refused" != main.status
        return dataclasses.replace(
            main,
            calls=main.calls + lesser.calls,
            worst=max((worst for worst in measured if worst is not None), default=None),
            layouts=tuple(sorted({*main.layouts, *lesser.layouts})),
            reason=lesser.reason if is_partly else main.reason or lesser.reason,
            is_partly_refused=main.is_partly_refused or is_partly,
        )


def tally(rows: Iterable[Tried]) -> list[Tried]:
    """One row for each operator, type and way, in order."""
    joined: dict[tuple[str, str, str], Tried] = {}
    for row in rows:
        joined[row.key] = joined[row.key].joined(row) if row.key in joined else row
    return [joined[key] for key in sorted(joined)]
