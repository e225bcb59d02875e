"""What a report says, apart from its form: the verdict, the changes and the trends."""

from __future__ import annotations

import collections
import datetime
import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from truestep.planning.units import figure
from truestep.report import words
from truestep.report.changes import BAD_CHANGES
from truestep.storage.records import OUTCOMES, CaseRecord, RunRecord, Speed, TargetRecord


class Status(enum.IntEnum):
    """The exit status of `truestep nightly`."""

    WELL = 0
    FAILED = 1
    SLOWER = 2
    BROKEN = 3


@dataclass(frozen=True)
class Change:
    case: CaseRecord
    """As it is tonight, or as it last was if it is no longer run."""
    since: datetime.datetime | None = None
    """The first night of this outcome, if that was before tonight."""
    versions: tuple[str, ...] = ()
    """What changed between the last night on which the case passed and the next."""


@dataclass(frozen=True)
class Point:
    night: int
    """An index into `Digest.nights`."""
    value: float
    level: float | None = None
    """None for an invalid figure, which belongs to no level."""


@dataclass(frozen=True)
class Shift:
    """A change of level. It began on `night`, or at least between `earliest` and `latest`."""

    night: int
    earliest: int
    latest: int
    ratio: float
    versions: tuple[str, ...]


@dataclass
class Trend:
    case: CaseRecord
    target: TargetRecord
    """Both as on the last night that measured the series."""
    state: str
    """slower, suspect, invalid, faster, steady, new, absent, or empty without a history."""
    points: list[Point] = field(default_factory=list)
    shifts: list[Shift] = field(default_factory=list)
    usual: float | None = None
    level: float | None = None
    noise: float | None = None
    fell: Shift | None = None
    accepted: str = ""

    @property
    def throughput(self) -> Speed:
        assert self.case.throughput is not None
        return self.case.throughput


@dataclass
class Digest:
    run: RunRecord
    changes: dict[str, list[Change]]
    trends: list[Trend]
    nights: list[datetime.datetime] = field(default_factory=list)
    """Ends with tonight. Empty for a run that is in no history."""
    drift: list[str] = field(default_factory=list)
    """How the targets differ from the night before."""
    recent: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """For a suite and a target, the worst outcome of each of the last nights."""
    warnings: list[str] = field(default_factory=list)
    accept: str = "truestep accept"

    @classmethod
    def of_run(cls, run: RunRecord) -> Digest:
        targets = run.targets_by_name()
        stopped = run.stopped_targets()
        failing = [
            Change(case)
            for case in run.cases
            if case.outcome in ("failed", "error") and case.target not in stopped
        ]
        trends = [
            Trend(case, targets[case.target], "" if case.valid_speed else "invalid")
            for case in run.cases
            if case.throughput
        ]
        return cls(run, {"failing": failing} if failing else {}, trends)

    @property
    def started(self) -> datetime.datetime:
        return self.run.start()

    @functools.cached_property
    def targets(self) -> dict[str, TargetRecord]:
        return self.run.targets_by_name()

    @functools.cached_property
    def matrix(self) -> dict[str, dict[str, dict[str, int]]]:
        """Suite, then target, then outcome."""
        cells: dict[tuple[str, str], list[CaseRecord]] = collections.defaultdict(list)
        for case in self.run.cases:
            cells[suite_of(case.id), case.target].append(case)
        return {
            suite: {target: tally(cells[suite, target]) for target in self.targets}
            for suite in sorted({suite for suite, _ in cells})
        }

    @functools.cached_property
    def totals(self) -> dict[str, int]:
        return tally(self.run.cases)

    @functools.cached_property
    def problems(self) -> list[str]:
        """Why the run cannot be taken as whole."""
        problems = list(self.run.problems)
        if not self.run.complete and not problems:
            problems.append("the run stopped early")
        for target, reason in self.run.stopped_targets().items():
            problems.append(f"nothing was judged for {target}: {reason}")
        return problems or ([] if self.run.cases else ["no case ran"])

    def having(self, state: str) -> list[Trend]:
        return [trend for trend in self.trends if trend.state == state]

    @property
    def status(self) -> Status:
        if "failed" in self.totals or "dropped" in self.changes:
            return Status.FAILED
        if self.problems or "error" in self.totals:
            return Status.BROKEN
        return Status.SLOWER if self.having("slower") else Status.WELL

    @property
    def headline(self) -> str:
        def number(*kinds: str, outcome: str) -> int:
            changes = (change for kind in kinds for change in self.changes.get(kind, ()))
            return sum(change.case.outcome == outcome for change in changes)

        counts = [
            (number("broke", outcome="failed"), "case broke", "cases broke"),
            (number("failing", outcome="failed"), "case fails", "cases fail"),
            (number("still", outcome="failed"), "case still fails", "cases still fail"),
            (number("dropped", outcome="unsupported"), "case lost support", "cases lost support"),
            (
                number(*BAD_CHANGES, outcome="error"),
                "case ended in an error",
                "cases ended in errors",
            ),
            (len(self.having("slower")), "benchmark is slower", "benchmarks are slower"),
        ]
        parts = [words.count(*count) for count in counts if count[0]]
        if self.problems:
            parts.insert(0, "The run is broken")
        if parts:
            return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
        if len(self.nights) < 2:
            return "Nothing failed"
        is_judged = any(t.state in ("steady", "faster", "suspect") for t in self.trends)
        return "Nothing broke or slowed" if is_judged else "Nothing broke"

    @functools.cached_property
    def days(self) -> list[str]:
        """Each night's date, and its time too if it shares the date."""
        dates = collections.Counter(night.date() for night in self.nights)
        return [words.day(n) + f", {n:%H:%M}" * (dates[n.date()] > 1) for n in self.nights]

    def day(self, night: int) -> str:
        return self.days[night]

    def when(self, shift: Shift) -> str:
        first, last = self.day(shift.earliest), self.day(shift.latest)
        return self.day(shift.night) + ("" if first == last else f" (between {first} and {last})")

    def story(self, trend: Trend) -> list[str]:
        """A line or two on a series that is slower, faster, invalid or a suspect."""
        if trend.state == "invalid":
            return [words.why_invalid(trend.case)]
        assert trend.usual
        assert trend.level
        level = f"{figure(trend.level)} samples/s"
        level += "" if trend.target.hardware else f" [{words.backend(trend.target)}]"
        if trend.state == "suspect":
            figures = [trend.throughput.samples_per_second, *(trend.throughput.again or ())]
            return [f"measured {', then '.join(map(figure, figures))}; its level is {level}"]
        shift = trend.fell or trend.shifts[-1]
        before = trend.usual if trend.fell else trend.level / shift.ratio
        return [
            f"{words.change(trend.level / before)} since {self.when(shift)}, "
            f"from {figure(before)} to {level}",
            f"Changed then: {', '.join(shift.versions) or 'no recorded version'}",
        ]


def suite_of(case_id: str) -> str:
    return case_id.partition("::")[0]


def tally(cases: Iterable[CaseRecord]) -> dict[str, int]:
    counts = collections.Counter(case.outcome for case in cases)
    return {outcome: counts[outcome] for outcome in OUTCOMES if outcome in counts}
