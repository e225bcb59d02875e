"""From the nights' throughputs to series, their levels, and the versions that changed with them."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math

from msgspec.structs import replace

from truestep.results.nightly import detect
from truestep.results.report.levels import Point, Shift, Trend, counted
from truestep.results.storage.history import Past, Series
from truestep.results.storage.records import CaseRecord, Speed


class Line:
    """One series over the nights that measured it. Invalid figures take no part in its levels."""

    def __init__(self, past: Past, series: Series, cases: dict[int, CaseRecord]) -> None:
        self.past, self.series, self.cases = past, series, cases
        speeds = {night: speed for night, case in cases.items() if (speed := case.valid_speed)}
        self.valid = list(speeds)
        self.values = [counted(speed).samples_per_second for speed in speeds.values()]
        confirmed = [index for index, speed in enumerate(speeds.values()) if speed.confirmed]
        self.acceptance, accepted = past.accepted.get(series), 0
        if self.acceptance:
            names = [past.nights[night].name for night in self.valid]
            accepted = min(bisect.bisect_left(names, self.acceptance.night), len(names) - 1)
        self.accepted = accepted
        self.reading = detect.read(self.values, confirmed, accepted) if self.valid else None

    @functools.cached_property
    def memory(self) -> Line | None:
        """The line of its peak memory, on the nights that measured the same memory as the last."""
        speeds = {n: s for n, case in self.cases.items() if (s := case.valid_speed) and _peak(s)}
        if not speeds:
            return None
        kind = next(reversed(speeds.values())).memory_of
        cases = {
            night: replace(self.cases[night], throughput=memory_as_speed(speed))
            for night, speed in speeds.items()
            if speed.memory_of == kind
        }
        return Line(self.past, self.series.of_memory(), cases)

    def trend(self) -> Trend:
        trend = self._trend()
        peaks = [peak for c in self.cases.values() if (s := c.valid_speed) and (peak := _peak(s))]
        # Most peaks never move, and their levels need not be searched for.
        if peaks and math.log(max(peaks) / min(peaks)) > detect.LEAST_CHANGE and self.memory:
            memory = self.memory._trend()
            trend.rise = memory if memory.state == "slower" else None
        return trend

    def _trend(self) -> Trend:
        night, case = next(reversed(self.cases.items()))
        trend = Trend(case, self.past.nights[night].targets[case.target], "invalid")
        figures = {
            n: c.throughput.samples_per_second for n, c in self.cases.items() if c.throughput
        }
        points = {n: Point(n, figures[n]) for n in figures.keys() - set(self.valid)}
        if reading := self.reading:
            for level in reading.levels:
                for index in range(level.start, level.end):
                    valid = self.valid[index]
                    points[valid] = Point(valid, self.values[index], level.value)
            slide = _slide(reading)
            for before, level in itertools.pairwise(reading.levels):
                shift = self._shift(before, level)
                if level is reading.fell:
                    trend.fell = shift
                if level in slide:
                    trend.drops.append(shift)
                if level in slide or abs(math.log(shift.ratio)) >= detect.LEAST_CHANGE:
                    trend.shifts.append(shift)
            trend.usual, trend.level = reading.usual.value, reading.levels[-1].value
            trend.noise = reading.noise
            if reading.fell:
                trend.state = "slower"  # whatever has become of its figure since
            elif case.valid_speed:
                trend.state = self._state(reading, trend)
        if self.acceptance and self.accepted > 0:
            trend.accepted = self.acceptance.note or "no note"
        trend.points = [points[night] for night in sorted(points)]
        return trend

    def _state(self, reading: detect.Reading, trend: Trend) -> str:
        first = trend.throughput.samples_per_second
        if len(self.valid) <= detect.LEAST_NIGHTS:
            return "new"
        if trend.shifts and trend.shifts[-1].night == self.valid[-1]:
            return "faster" if trend.shifts[-1].ratio > 1 else "steady"
        is_odd = trend.throughput.again is not None or reading.is_odd(first)
        return "suspect" if is_odd and first < reading.levels[-1].value else "steady"

    def _shift(self, before: detect.Level, level: detect.Level) -> Shift:
        # Every night on which it may have begun counts, so a date one night off hides no upgrade.
        span = [self.past.nights[n] for n in self.valid[level.earliest - 1 : level.latest + 1]]
        target = self.cases[self.valid[level.start]].target
        steps = itertools.pairwise(night for night in span if target in night.targets)
        versions = [change for old, new in steps for change in old.differences(new, target)]
        start, earliest, latest = (
            self.valid[i] for i in (level.start, level.earliest, level.latest)
        )
        return Shift(start, earliest, latest, level.value / before.value, tuple(versions))


def _peak(speed: Speed) -> float | None:
    return speed.peak_memory if 0 < (speed.peak_memory or 0) < math.inf else None


def memory_as_speed(speed: Speed) -> Speed:
    """One over the peak, in a speed's place: a rise is then found as a slowdown is."""
    assert speed.peak_memory
    again = speed.memory_again and [1 / peak for peak in speed.memory_again if peak > 0]
    return Speed(
        samples_per_second=1 / speed.peak_memory,
        memory_of=speed.memory_of,
        again=again,
        confirmed=speed.memory_confirmed,
    )


def _slide(reading: detect.Reading) -> list[detect.Level]:
    """The levels of a standing slowdown, from the first that was below the usual one."""
    if not reading.fell:
        return []
    first = reading.levels.index(reading.fell)
    while reading.levels[first - 1].value < reading.usual.value:
        first -= 1
    return reading.levels[first:]


def lines(past: Past) -> dict[Series, Line]:
    cases: dict[Series, dict[int, CaseRecord]] = collections.defaultdict(dict)
    for index, night in enumerate(past.nights):
        for series, case in night.benchmarks.items():
            cases[series][index] = case
    return {series: Line(past, series, own) for series, own in cases.items()}
