"""Whether a schedule reaches its optimizer, at what pace, and where it takes the rate."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Sequence

from truestep.engine.checks.links.record import Script, some
from truestep.engine.views import StepView
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.findings.phrases import count, listed
from truestep.findings.training import RateCurve
from truestep.protocol.setups import DEAD_RATE, Course, ScheduleState, Tick

EARLY = 0.55
"""A schedule that is over within this share of a run was not made for it, as at twice its pace."""
_FOR_GOOD = 1_000_000
_DRAWN = 240


@dataclass
class Rates:
    count: int = 0
    lines: list[str] = field(default_factory=list)
    curves: list[RateCurve] = field(default_factory=list)


class _Schedule:
    """One schedule over the watched steps."""

    def __init__(self, place: int, views: Sequence[StepView]) -> None:
        self.states: list[ScheduleState] = []
        self.ticks: list[Tick] = []
        self.steps: list[tuple[StepView, list[Tick]]] = []
        """Each step of the optimizer that it drives or should, with the ticks since the last."""
        since: list[Tick] = []
        for view in views:
            for state in view.step.setup.schedules[place : place + 1]:
                self.states.append(state)
                self.ticks += state.ticks
                since += state.ticks
                if state.drives or state.is_astray:
                    self.steps.append((view, since))
                    since = []
        self.kind = self.states[0].kind
        self.drives = any(state.drives for state in self.states)
        self.course = next((state.course for state in self.states if state.course), None)
        # A schedule may wait while steps are skipped.
        pairs = zip(self.steps, self.steps[1:])
        self.between = [own for (last, _), own in pairs if not last.step.is_skipped]
        counts = {len(ticks) for _, ticks in self.between}
        self.is_told = any(tick.is_told for tick in self.ticks)
        self.pace = counts.pop() if len(counts) == 1 and not self.is_told else 0
        """Its steps for each update, or 0 if they are not regular."""
        self.rates = [(ticks[-1].rate, _rate(view)) for view, ticks in self.steps if ticks]
        """What it set, and what the next step used."""

    @property
    def is_obeyed(self) -> bool:
        return all(math.isclose(*pair, rel_tol=1e-6) for pair in self.rates)

    @property
    def is_foreseen(self) -> bool:
        """Whether its copy gave the rates that it did itself."""
        ahead = dict(self.course.points) if self.course else {}
        seen = ((ahead.get(n, tick.rate), tick.rate) for n, tick in enumerate(self.ticks, 1))
        is_alike = all(math.isclose(*pair, rel_tol=1e-5) for pair in seen)
        return bool(ahead) and is_alike and not self.is_told


def judge_schedules(
    script: Script, verdict: Verdict, warnings: Verdict, views: Sequence[StepView]
) -> Rates:
    found = max(len(view.step.setup.schedules) for view in views)
    schedules = [own for place in range(found) if (own := _Schedule(place, views)).steps]
    rates = Rates(len(schedules))
    driven = {view.step.optimizer for own in schedules if own.drives for view, _ in own.steps}
    for own in schedules:
        judge = _ScheduleJudge(script, verdict, warnings, own)
        if own.drives:
            judge.judge_pace()
            judge.judge_effect([other for other in schedules if other is not own])
            judge.show(rates)
        elif own.steps[-1][0].step.optimizer not in driven:
            judge.judge_owner()
    covered = {
        name for own in schedules if own.drives for w, _ in own.steps for name in w.step.held
    }
    for names in dict.fromkeys(frozenset(view.step.held) for view in views):
        mine = [view for view in views if view.step.held.keys() == names]
        if covered.isdisjoint(names) and any("lr" in group for group in mine[0].step.groups):
            rates.lines.append(_seen(_title(script, mine[0]), mine))
    return rates


class _ScheduleJudge:
    def __init__(self, script: Script, verdict: Verdict, warnings: Verdict, own: _Schedule) -> None:
        self._script, self._verdict, self._warnings, self._own = script, verdict, warnings, own
        self._optimizer = own.steps[-1][0].step.kind

    def _warn(self, kind: str, why: Cause | None = None, **values: Any) -> None:
        own = self._own
        finding = Finding.of(kind, ("settings", 0, f"the schedule {own.kind}"), **values)
        self._script.add(self._warnings, finding, own.ticks[-1].line, why)

    def judge_owner(self) -> None:
        own = self._own
        if not own.ticks:
            self._verdict.note(
                f"the schedule {own.kind} belongs to an optimizer that has not stepped"
            )
        elif not (own.is_obeyed and len(set(own.rates)) > 1):  # or the script hands its rates on
            self._warn("schedule_astray", cause("optimizer_rebuilt"), optimizer=self._optimizer)

    def judge_pace(self) -> None:
        own = self._own
        if own.pace < 2:
            return
        lines = list(dict.fromkeys(tick.line for tick in own.ticks))
        if all(_follows_passes(w, ticks) for w, ticks in own.between):
            self._warn("schedule_pace", pace=own.pace, how="once for each micro-batch")
        elif all(
            len({(t.line, t.after) for t in ticks}) > len({t.after for t in ticks})
            for _, ticks in own.between
        ):
            self._warn("schedule_pace", pace=own.pace, how=f"from {listed(lines, 3)}")

    def judge_effect(self, others: Sequence[_Schedule]) -> None:
        own = self._own
        if own.is_obeyed:
            return
        meant, used = ({pair[side] for pair in own.rates} for side in (0, 1))
        for other in (other for other in others if other.rates and other.is_obeyed):
            if other.steps[-1][0] is own.steps[-1][0]:
                if other.course and other.course.ignores_the_rate:
                    self._warn("schedule_overwritten", by=f"the schedule {other.kind}")
                return
        if len(used) == 1 < len(meant):
            self._warn("schedule_overwritten", by=f"a constant {used.pop():.3g}")
        else:
            self._verdict.note(f"the script changes the rates that {own.kind} sets")

    def show(self, rates: Rates) -> None:
        own, views = self._own, [view for view, _ in self._own.steps]
        title = _title(self._script, views[0])
        is_still = not own.ticks and len(set(map(_rate, views))) == 1
        if not (own.course and own.is_foreseen and own.is_obeyed and (own.ticks or is_still)):
            why = "has not been stepped yet" if not own.ticks else "was not run ahead"
            rates.lines.append(f"{_seen(title, views)}; {own.kind} {why}")
            return
        pace, planned = own.pace or 1, _planned(views) if own.pace else 0
        unit = "update" if own.pace else "step"
        line = f"{title} {_told(own.course, pace, unit)}, by {own.kind}"
        if is_still:
            line += f", which was not stepped in {count(len(views), 'update')}"
        elif pace > 1:
            each = ", once for each rank" * (pace == self._script.size)
            line += f", which is stepped {pace} times for each update{each}"
        line += f"; the script's loops make at least {count(planned, 'update')}" * (
            planned > len(views)
        )
        rates.lines.append(line)
        points = _drawn(own.course, pace, planned)
        title += f", by {own.kind}"
        unit = "updates" if own.pace else "steps of the schedule"
        rates.curves.append(RateCurve(title, unit, points, planned * (planned > len(views))))
        if own.pace:
            self._judge_course(own.course, max(planned, len(views)))

    def _judge_course(self, course: Course, planned: int) -> None:
        points, pace = course.points, self._own.pace
        top = max(rate for _, rate in points)
        alive = max((n for n, (_, rate) in enumerate(points) if rate > DEAD_RATE * top), default=-1)
        if _turns_round(course):
            how, steps = "is over, and its rate rises again,", points[course.low][0]
        elif alive + 1 < len(points):
            how, steps = "leaves next to no rate", points[alive + 1][0]
        else:
            return
        updates = math.ceil(steps / pace)
        if updates <= EARLY * planned and updates + 2 < planned:
            why = cause(
                "schedule_for_each_rank" if 1 < pace == self._script.size else "schedule_too_short"
            )
            self._warn("schedule_ends_early", why, how=how, updates=updates, planned=planned)


def _follows_passes(view: StepView, ticks: Sequence[Tick]) -> bool:
    """Whether a schedule is stepped between the passes that add up to one step, each time."""
    places = {tick.after for tick in ticks}
    return len(view.passes) > 1 and all(own.number in places for own in view.passes[:-1])


def _rate(view: StepView) -> float:
    rates = (group.get("lr") for group in view.step.groups)
    return max((rate for rate in rates if isinstance(rate, (int, float))), default=0.0)


def _title(script: Script, view: StepView) -> str:
    """Where two optimizers are of one class, each is told by its weights."""
    step = view.step
    alike = (own.step for own in view.neighbours if own.step.kind == step.kind)
    has_twin = step.held and any(own.held.keys().isdisjoint(step.held) for own in alike)
    whose = f" for {some([script.shown(name) for name in step.held])}" if has_twin else ""
    return f"{step.kind}'s rate{whose}"


def _seen(title: str, views: Sequence[StepView]) -> str:
    rates = [_rate(view) for view in views]
    if len({f"{rate:.3g}" for rate in rates}) == 1:
        return f"{title} is {rates[0]:.3g} so far"
    return f"{title} goes from {rates[0]:.3g} to {rates[-1]:.3g} in {len(rates)} updates"


def _planned(views: Sequence[StepView]) -> int:
    """The least number of updates that the script's loops make."""
    steps = [view.step for view in views if view.step.setup.loops.turns]
    strides = []
    for one, other in zip(steps, steps[1:]):
        counted = (other.setup.loops.counter or 0) - (one.setup.loops.counter or 0)
        strides += [counted, other.passes - one.passes]
    return min(step.setup.loops.turns for step in steps) // max(*strides, 1) if strides else 0


def _turns_round(course: Course) -> bool:
    """Whether the rate climbs back as it came, as a cosine does. A restart or a cycle does not."""
    near = [rate for _, rate in course.points[max(course.low - 2, 0) : course.low + 3]]
    if course.low == course.peak or len(near) < 5:
        return False
    far, close, _, after, later = (rate - near[2] for rate in near)
    is_mirrored = math.isclose(close, after, rel_tol=0.05) and math.isclose(
        far, later, rel_tol=0.05
    )
    return is_mirrored and after > 0 and (later > 2.5 * after or course.peak == 0)


def _told(course: Course, pace: int, unit: str) -> str:
    points = course.points

    def at(place: int) -> str:
        steps, rate = points[place]
        rate = rate if rate > 1e-9 * points[course.peak][1] else 0
        how = " (as far as it was run)" if place == len(points) - 1 else ""
        return f"{rate:.3g} after {count(math.ceil(steps / pace), unit)}{how}"

    if course.low == 0:
        span = f" for at least {count(points[-1][0] // pace, unit)}" * (points[-1][0] < _FOR_GOOD)
        return f"stays at {points[0][1]:.3g}{span}"
    parts = [f"starts at {points[0][1]:.3g}"]
    parts += [f"warms up to {at(course.peak)}"] * (course.peak > 0)
    parts += [f"falls to {at(course.low)}"] * (course.low > course.peak)
    low = points[course.low][1]
    parts += ["would then rise again"] * any(
        r > 1.01 * low + 1e-12 for _, r in points[course.low :]
    )
    return listed(parts)


def _drawn(course: Course, pace: int, planned: int) -> tuple[tuple[float, float], ...]:
    """The course to its low, or to the end of the script's loops."""
    turn = course.points[course.low][0]
    end = max(turn * (1 if course.low > course.peak else 2), planned * pace) or course.points[-1][0]
    points: list[tuple[float, float]] = []
    for place, (steps, rate) in enumerate(course.points):
        is_turn = place in (0, course.peak, course.low)
        if is_turn or steps >= end or steps - points[-1][0] * pace >= end / _DRAWN:
            points.append((steps / pace, rate))
        if steps >= end:
            break
    return tuple(points)
