"""Where a series of throughputs changed its level, allowing for its own noise.

All arithmetic is on logarithms, so a distance is a ratio. A change shows in one of two ways: a
large one is confirmed on its first night by measuring again, and a small one by lasting.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

LEAST_NIGHTS = 3
"""How many nights a level must have held before anything is judged against it."""
LEAST_CHANGE = 0.03
# An unconfirmed change must last this many nights, so that a run of outliers makes none.
_LASTING = 4
# In standard deviations: an odd measurement, a confirmed night, and a lasting change.
_ODD, _CONFIRMED, _SIGNIFICANT = 2.5, 3.3, 4.3
_OUTLIER = 3.0
_LEAST_NOISE = 0.005
# Noise is judged on recent nights, since a machine can become quieter or louder.
_NOISE_NIGHTS = 90
# A start is plausible while its squared error is within this of the best start's.
_PLAUSIBLE = 5.0


@dataclass(frozen=True)
class Level:
    """The nights `start` to `end` - 1, over which the throughput held."""

    start: int
    end: int
    value: float
    earliest: int
    latest: int
    """`earliest` and `latest` are the first and last night on which it may really have begun."""

    @property
    def nights(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Reading:
    levels: list[Level]
    noise: float
    usual: Level
    """The best level that has held since the last acceptance."""
    fell: Level | None
    """The level at which the series went below `usual`, if it has stayed there."""

    def deviation(self, value: float) -> float:
        """How many standard deviations `value` lies from the present level.

        A distance below the least change gives 0.
        """
        level = self.levels[-1]
        distance = math.log(value / level.value)
        if abs(distance) < LEAST_CHANGE or level.end < LEAST_NIGHTS:
            return 0.0
        return distance / (self.noise * math.sqrt(1 + 1 / level.nights))

    def is_odd(self, value: float) -> bool:
        return abs(self.deviation(value)) > _ODD

    def confirms(self, first: float, again: Sequence[float]) -> bool | None:
        """Whether the level has changed tonight, or None while another measurement is needed.

        Three of three further measurements must be odd in the same direction, or four of five.
        """
        if not self.is_odd(first):
            return False
        # The first may be an outlier in either direction, so it has no vote.
        side = math.copysign(1, self.deviation(statistics.median(again or [first])))
        odd = sum(side * self.deviation(value) > _ODD for value in again)
        usual = len(again) - odd
        if usual >= 2:
            return False
        if odd < 3 + usual:
            return None
        # Measurements of one night share its conditions, so their number does not lower this bar.
        return side * self.deviation(statistics.median(again)) > _CONFIRMED


def read(values: Sequence[float], confirmed: Collection[int] = (), accepted: int = 0) -> Reading:
    """Find the levels and the noise of a series.

    A change was confirmed on the nights `confirmed`, and an accepted level began on `accepted`.
    """
    logs = np.log(np.asarray(values, dtype=np.float64))
    cuts = sorted({0, accepted, *confirmed, len(logs)})
    parts = [logs[start:end] for start, end in itertools.pairwise(cuts)]
    smooth = np.concatenate([_running_median(part) for part in parts])
    steps = np.concatenate([np.diff(part) for part in parts])
    noise = _noise(steps / math.sqrt(2))
    for _ in range(2):
        # Steps from night to night give a first figure, and distances from the levels a better one.
        clean = np.where(abs(logs - smooth) > _OUTLIER * noise, smooth, logs)
        edges = [
            start + edge
            for start, end in itertools.pairwise(cuts)
            for edge in _partition(clean[start:end] / noise)
        ] + [len(logs)]
        spans = [logs[start:end] for start, end in itertools.pairwise(edges) if end - start > 1]
        residuals = [(s - _centre(s, noise)) * math.sqrt(len(s) / (len(s) - 1)) for s in spans]
        noise = _noise(np.concatenate([np.empty(0), *residuals]))
    levels = _levels(logs, _merge(logs, edges, noise, accepted), noise, accepted)
    usual, fell = _standing([level for level in levels if level.start >= accepted], noise, accepted)
    return Reading(levels, noise, usual, fell)


def _running_median(logs: Values) -> Values:
    width = 2 * _LASTING - 1
    if len(logs) <= width:
        return np.full(len(logs), np.median(logs))
    windows = np.lib.stride_tricks.sliding_window_view(logs, width)
    return np.pad(np.sort(windows)[:, width // 2], width // 2, mode="edge")


def _noise(residuals: Values) -> float:
    """A standard deviation without the outliers, and on the safe side while nights are few."""
    sizes = abs(residuals[-_NOISE_NIGHTS:])
    count = max(len(sizes), 1)
    spread = 1.4826 * float(np.median(sizes)) if len(sizes) else 0.0
    for _ in range(2 if spread else 0):
        spread = math.sqrt(np.mean(sizes[sizes <= 3.5 * spread] ** 2))
    return max(spread * (1 + 1.5 / count), 0.1 / count, _LEAST_NOISE) if count > 1 else 0.05


def _centre(logs: Values, noise: float) -> float:
    median = np.median(logs)
    near = logs[abs(logs - median) <= _OUTLIER * noise]
    return float(near.mean() if len(near) else median)


def _partition(scaled: Values) -> list[int]:
    """The starts of the levels that make squared error plus a price for each level least."""
    count = len(scaled)
    sums = np.concatenate([[0.0], np.cumsum(scaled - scaled.mean())])
    places = np.arange(count + 1)
    cost, previous = np.full(count + 1, np.inf), np.zeros(count + 1, dtype=int)
    cost[0] = 0.0
    for end in range(_LASTING, count + 1):
        starts = slice(end - _LASTING + 1)
        costs = cost[starts] - (sums[end] - sums[starts]) ** 2 / (end - places[starts])
        previous[end] = costs.argmin()
        cost[end] = costs[previous[end]] + _SIGNIFICANT**2
    edges = [int(previous[count])]
    while edges[0]:
        edges.insert(0, int(previous[edges[0]]))
    return edges


def _merge(logs: Values, edges: list[int], noise: float, accepted: int) -> list[int]:
    """Drop the confirmed changes that later nights have not borne out."""
    kept = [0]
    for edge, end in itertools.pairwise(edges[1:]):
        before, after = logs[kept[-1] : edge], logs[edge:end]
        error = noise * math.sqrt(1 / len(before) + 1 / len(after))
        bar = _ODD if min(len(before), len(after)) < _LASTING else _CONFIRMED
        if edge == accepted or abs(_centre(after, noise) - _centre(before, noise)) > bar * error:
            kept.append(edge)
    return [*kept, len(logs)]


def _levels(logs: Values, edges: list[int], noise: float, accepted: int) -> list[Level]:
    """Move each start to the night that fits best: a change may be confirmed a night late."""
    centres = [_centre(logs[start:end], noise) for start, end in itertools.pairwise(edges)]
    starts = [(0, 0, 0)]
    for edge, end, (old, new) in zip(edges[1:], edges[2:], itertools.pairwise(centres)):
        first = starts[-1][0]
        span = logs[first:end]
        as_old, as_new = (np.minimum(((span - c) / noise) ** 2, _OUTLIER**2) for c in (old, new))
        errors = np.cumsum(as_old - as_new)[:-1]
        plausible = first + 1 + np.flatnonzero(errors <= errors.min() + _PLAUSIBLE)
        best = edge if edge == accepted else first + 1 + int(errors.argmin())
        starts.append((best, min(best, int(plausible[0])), max(best, int(plausible[-1]))))
    ends = [start for start, _, _ in starts[1:]] + [len(logs)]
    return [
        Level(start, end, math.exp(centre), earliest, latest)
        for (start, earliest, latest), end, centre in zip(starts, ends, centres)
    ]


def _standing(levels: list[Level], noise: float, accepted: int) -> tuple[Level, Level | None]:
    """The usual level, and the one at which a standing slowdown began.

    Drops are held against the best level rather than the last, so that small ones add up.
    """
    usual, fell = levels[0], None
    for level in levels[1:]:
        drop = math.log(usual.value / level.value)
        error = noise * math.sqrt(1 / usual.nights + 1 / level.nights)
        has_held = usual.nights >= LEAST_NIGHTS or 0 < accepted == usual.start
        if has_held and drop > max(LEAST_CHANGE, _ODD * error):
            fell = fell or level
            continue
        fell = None
        if not has_held or (drop < 0 and level.nights >= LEAST_NIGHTS):
            usual = level
    return usual, fell
