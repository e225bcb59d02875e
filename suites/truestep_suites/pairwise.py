"""Few rows that between them hold every possible pair of settings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

Row = tuple[int, ...]
Pair = tuple[tuple[int, int], tuple[int, int]]


def pairs_in(row: Row) -> set[Pair]:
    return set(itertools.combinations(enumerate(row), 2))


def cover(sizes: Sequence[int], allowed: Callable[[Row], bool]) -> list[Row]:
    """Rows of indices, one for each setting. Index 0 is a setting's plainest value.

    A pair counts as possible if some allowed row has it with at most two other settings off
    index 0. The result depends on nothing but the arguments, so case ids are stable.
    """
    settings = [(axis, value) for axis, size in enumerate(sizes) for value in range(size)]
    wanted = [(a, b) for a, b in itertools.combinations(settings, 2) if a[0] != b[0]]
    # The largest axes first: they decide how many rows there must be.
    wanted.sort(key=lambda pair: -sizes[pair[0][0]] * sizes[pair[1][0]])
    missing, rows = set(wanted), []
    for pair in wanted:
        if pair in missing:
            row = next(filter(allowed, _rows_with(pair, sizes)), None)
            if row is not None:
                row = _improve(row, dict(pair), sizes, missing, allowed)
                rows.append(row)
                missing -= pairs_in(row)
    return rows


def _rows_with(pair: Pair, sizes: Sequence[int]) -> Iterator[Row]:
    fixed = dict(pair)
    free = [(a, v) for a, size in enumerate(sizes) if a not in fixed for v in range(1, size)]
    plainest = [fixed.get(axis, 0) for axis in range(len(sizes))]
    for count in range(3):
        for others in itertools.combinations(free, count):
            row = plainest.copy()
            for axis, value in others:
                row[axis] = value
            yield tuple(row)


def _improve(
    row: Row,
    fixed: dict[int, int],
    sizes: Sequence[int],
    missing: set[Pair],
    allowed: Callable[[Row], bool],
) -> Row:
    for axis in 2 * [axis for axis in range(len(sizes)) if axis not in fixed]:
        choices = [(*row[:axis], value, *row[axis + 1 :]) for value in range(sizes[axis])]
        # The first of the best that is allowed. Asking that costs the most.
        choices.sort(key=lambda choice: -_news(choice, axis, missing))
        row = next(filter(allowed, choices))
    return row


def _news(row: Row, axis: int, missing: set[Pair]) -> int:
    """How many missing pairs the row holds with its setting on this axis."""
    own = axis, row[axis]
    return sum((min(own, other), max(own, other)) in missing for other in enumerate(row))
