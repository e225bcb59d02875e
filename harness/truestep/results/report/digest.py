"""What a report says, apart from its form: the verdict, the changes and the trends."""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from truestep.findings.phrases import listed
from truestep.results.report import words
from truestep.results.report.changes import BAD_CHANGES
from truestep.results.report.levels import Shift, Trend
from truestep.results.report.scripts import STILL_RUNNING, ScriptView, scripts_of
from truestep.results.storage.records import OUTCOMES, CaseRecord, RunRecord, TargetRecord
from truestep.results.units import figure


class NightStatus(enum.IntEnum):
    """The exit status of `truestep nightly`."""

    WELL = 0
    FAILED = 1
    SLOWER = 2
    BROKEN = 3

    @classmethod
    def worst(cls, *statuses: NightStatus) -> NightStatus:
        return max(statuses, key=(cls.WELL, cls.SLOWER, cls.BROKEN, cls.FAILED).index)


@dataclass(frozen=True)
class Change:
    case: CaseRecord
    """The case as it is tonight, or as it last was if it is no longer run."""
    since: datetime.datetime | None = None
    """The first night of this outcome, if that was before tonight."""
    versions: tuple[str, ...] = ()
    """What changed between the last night on which the case passed and the next."""
    night: str = ""
    """The last night of a failed case that is no longer run, which is also `since`."""


@dataclass(frozen=True)
class MissingTarget:
    """A target that earlier nights of the job ran, as it was on the last of them."""

    name: str
    night: str
    started: datetime.datetime
    failing: int

    @property
    def story(self) -> str:
        failed = f", when {words.count(self.failing, 'case')} failed" if self.failing else ""
        return f"last run on {words.day(self.started)}{failed}"


@dataclass
class Digest:
    run: RunRecord
    changes: dict[str, list[Change]]
    trends: list[Trend]
    nights: list[datetime.datetime] = field(default_factory=list)
    """When each night of every job started. Empty for a run that is in no history."""
    drift: list[str] = field(default_factory=list)
    """How the targets differ from the night before."""
    recent: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The worst outcome of each of the last nights, by suite and target."""
    warnings: list[str] = field(default_factory=list)
    accept: str = "truestep accept"
    job: str = ""
    night: str = ""
    """The night's name in the history."""
    before: int | None = None
    """The night that this one is compared with, as an index into `nights`."""
    missing: list[MissingTarget] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """Later nights that cannot be read."""
    is_overdue: bool = False
    others: list[Digest] = field(default_factory=list)
    """The last night of each other job in the history."""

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
    def states(self) -> dict[tuple[str, str], str]:
        """Outcomes by target and case. A slower or invalid benchmark is not `passed`."""
        states: dict[tuple[str, str], str] = {(c.target, c.id): c.outcome for c in self.run.cases}
        for state in ("invalid", "heavier", "slower"):
            for trend in self.having(state):
                if states.get((trend.target.name, trend.case.id)) not in ("failed", "error"):
                    states[trend.target.name, trend.case.id] = state
        for change in self.changes.get("dropped", ()):
            states[change.case.target, change.case.id] = "dropped"
        return states

    @functools.cached_property
    def matrix(self) -> dict[str, dict[str, dict[str, int]]]:
        """The number of cases by suite, then target, then state."""
        cells: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for (target, case_id), state in self.states.items():
            cells[suite_of(case_id), target].append(state)
        return {
            suite: {target: _tally(cells[suite, target]) for target in self.targets}
            for suite in sorted({suite for suite, _ in cells}, key=words.natural)
        }

    @functools.cached_property
    def totals(self) -> dict[str, int]:
        return _tally(case.outcome for case in self.run.cases)

    @functools.cached_property
    def scripts(self) -> list[ScriptView]:
        return scripts_of(self.run)

    @functools.cached_property
    def script(self) -> ScriptView | None:
        """The script that the run is all about, if there is one. Its verdict is then the run's."""
        if len(self.scripts) != 1 or self.nights or self.run.problems:
            return None
        script = self.scripts[0]
        is_all = len(script.links) == len(self.run.cases) and len(self.run.targets) == 1
        # A pytest run that stopped early has more to tell than its script's verdict.
        return script if is_all and (self.run.complete or not script.record.label) else None

    @property
    def is_running(self) -> bool:
        return any(script.is_running for script in self.scripts)

    @functools.cached_property
    def problems(self) -> list[str]:
        """Why the run cannot be taken as whole."""
        problems = list(self.run.problems)
        if self.is_running:
            return [*problems, STILL_RUNNING]
        if not self.run.complete and not problems:
            problems.append("the run stopped early")
        links = (link for script in self.scripts for link in script.left_out)
        worded = {k.gap.line(): f"{k.reach}: {k.gap.name}: {k.gap.reason}" for k in links if k.gap}
        problems += [worded.get(line, line) for line in self.run.shortfalls()]
        return problems or ([] if self.run.cases else ["no case ran"])

    @property
    def accept_gaps(self) -> str:
        """The options that would let the gaps pass. A gap that an error left is to be mended."""
        broken = {case.target for case in self.run.cases if case.outcome == "error"}
        gaps = self.run.gaps if self.run.complete else []
        names = (gap.name for gap in gaps if gap.blocks and gap.target not in broken)
        return " ".join(f"--truestep-accept-gap={shlex.quote(name)}" for name in names)

    @property
    def remarks(self) -> list[str]:
        """Lines on what was not judged, beyond the run's `problems`."""
        only = self.run.job.only if self.run.job else ""
        return [f"this job runs {only} only"] * bool(only) + self.run.remarks()

    @property
    def staleness(self) -> list[str]:
        """Why this night may not be the last word."""
        day = words.day(self.started)
        lines = [
            f"the later night {name} cannot be read, so this is the verdict of {day}"
            for name in self.unread
        ]
        return lines + [f"the job has not run since {day}"] * self.is_overdue

    def having(self, state: str) -> list[Trend]:
        """The job's trends in a state. A series in any state may also be "heavier"."""
        own = (trend for trend in self.trends if not trend.job)
        return [t for t in own if (t.rise if state == "heavier" else t.state == state)]

    @property
    def _unmet(self) -> int:
        """How many targets lack an operator that the user requires."""
        return sum(gap.blocks and gap.cause == "required" for gap in self.run.gaps)

    @property
    def status(self) -> NightStatus:
        if "failed" in self.totals or self.changes.keys() & {"dropped", "unrun"}:
            return NightStatus.FAILED
        if self._unmet or any(target.failing for target in self.missing):
            return NightStatus.FAILED
        if self.problems or "error" in self.totals or self.missing or self.staleness:
            return NightStatus.BROKEN
        is_worse = self.having("slower") or self.having("heavier")
        return NightStatus.SLOWER if is_worse else NightStatus.WELL

    @property
    def overall(self) -> NightStatus:
        """The status of the whole history. A night's exit status is its own job's `status`."""
        return NightStatus.worst(self.status, *(other.status for other in self.others))

    @property
    def banner(self) -> str:
        """The headline, and whether another job has bad news."""
        unwell = sum(other.status != NightStatus.WELL for other in self.others)
        jobs = words.count(unwell, "other job needs", "other jobs need")
        joint = " here, but" if self.status == NightStatus.WELL else ", and"
        return f"{self.headline}{joint} {jobs} attention" if unwell else self.headline

    @property
    def headline(self) -> str:
        if self.script:
            return self.script.headline

        def number(*kinds: str, outcome: str) -> int:
            changes = (change for kind in kinds for change in self.changes.get(kind, ()))
            return sum(change.case.outcome == outcome for change in changes)

        failing = sum(bool(target.failing) for target in self.missing)
        counts = [
            (failing, "failing target is missing", "failing targets are missing"),
            (len(self.missing) - failing, "target is missing", "targets are missing"),
            (number("broke", outcome="failed"), "case broke", "cases broke"),
            (number("failing", outcome="failed"), "case fails", "cases fail"),
            (number("still", outcome="failed"), "case still fails", "cases still fail"),
            (number("dropped", outcome="unsupported"), "case lost support", "cases lost support"),
            (
                number(*BAD_CHANGES, outcome="error"),
                "case ended in an error",
                "cases ended in errors",
            ),
            (
                number("unrun", outcome="failed"),
                "failing case is no longer run",
                "failing cases are no longer run",
            ),
            (self._unmet, "target lacks required operators", "targets lack required operators"),
            (len(self.having("slower")), "benchmark is slower", "benchmarks are slower"),
            (
                len(self.having("heavier")),
                "benchmark takes more memory",
                "benchmarks take more memory",
            ),
        ]
        parts = [words.count(*count) for count in counts if count[0]]
        if len(self.problems) > self._unmet:
            gaps = [gap for gap in self.run.gaps if gap.blocks]
            is_whole = len(gaps) == len(self.problems) and "error" not in self.totals
            parts.insert(0, "Not all was judged" if is_whole else "The run is broken")
        if self.staleness:
            parts = [part[0].lower() + part[1:] for part in parts]
            parts.insert(0, "A newer night cannot be read" if self.unread else "The job is overdue")
        if parts:
            return listed(parts)
        if self.before is None:
            return "Nothing failed"
        is_judged = any(
            t.state in ("steady", "faster", "suspect") for t in self.trends if not t.job
        )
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
        """A few lines on a series that is slower, faster, invalid or a suspect."""
        if trend.state == "invalid":
            return [words.why_invalid(trend.case)]
        assert trend.usual
        assert trend.level
        level = f"{figure(trend.level)} samples/s"
        level += "" if trend.target.hardware else f" [{words.backend(trend.target)}]"
        if trend.state == "suspect":
            figures = [trend.throughput.samples_per_second, *(trend.throughput.again or ())]
            return [f"measured {', then '.join(map(figure, figures))}; its level is {level}"]
        if len(trend.drops) > 1:
            total = words.change(trend.level / trend.usual)
            steps = [
                f"{words.change(drop.ratio)} on {self.when(drop)}. {_changed_then(drop)}"
                for drop in trend.drops
            ]
            first = f"{total} in {len(steps)} steps, from {figure(trend.usual)} to {level}"
            return [first, *steps, *self.doubts(trend)]
        shift = trend.fell or trend.shifts[-1]
        before = trend.usual if trend.fell else trend.level / shift.ratio
        return [
            f"{words.change(trend.level / before)} since {self.when(shift)}, "
            f"from {figure(before)} to {level}",
            _changed_then(shift),
            *self.doubts(trend),
        ]

    def memory_story(self, trend: Trend) -> list[str]:
        assert trend.rise
        assert trend.rise.fell
        label = "" if trend.target.hardware else f" [{words.backend(trend.target)}]"
        first = f"{trend.memory_loss}{label}, since {self.when(trend.rise.fell)}"
        return [first, _changed_then(trend.rise.fell), *self.doubts(trend)]

    def doubts(self, trend: Trend) -> list[str]:
        """Why tonight has not shown whether a slowdown is over."""
        if trend.is_absent:
            return [f"Not measured since {self.day(trend.points[-1].night)}"]
        if not trend.case.valid_speed:
            return [f"Its last figure is invalid: {words.why_invalid(trend.case)}"]
        return []


def _changed_then(shift: Shift) -> str:
    return f"Changed then: {', '.join(shift.versions) or 'no recorded version'}"


def suite_of(case_id: str) -> str:
    return case_id.partition("::")[0]


def _tally(outcomes: Iterable[str]) -> dict[str, int]:
    counts = collections.Counter(outcomes)
    order = (*OUTCOMES, "dropped", "slower", "heavier", "invalid")
    return {outcome: counts[outcome] for outcome in order if outcome in counts}
