"""Counts and lists, as findings and reports word them."""

from __future__ import annotations

from typing import Sequence


def count(number: int, one: str, several: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def listed(names: Sequence[str], most: int | None = None, rest: str = "more") -> str:
    """Such as "a, b and c". Of over `most` names, the last place goes to a count of the `rest`."""
    if most and len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} {rest}"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
