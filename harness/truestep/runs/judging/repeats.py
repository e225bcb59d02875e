"""Running a failure again, to say whether it repeats."""

from __future__ import annotations

import dataclasses
import filecmp
import math
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings import Finding, Verdict, in_order
from truestep.findings.causes import cause
from truestep.findings.recurrence import Recurrence
from truestep.protocol.requests import Compare, Logging, SiftCalls, View
from truestep.runs.running.client import Allowance, TargetClient
from truestep.trace import Trace

_ENOUGH_REPEATED = 10
_MOST_RUNS, _LEAST_RUNS, _SECONDS_FOR_A_RATE = 8, 3, 3.0
_OF_CALLS = ("operators", "draws")
_EXAMPLE = re.compile(r"example (\d+):")
_NEAR = 2
"""Within this factor of a limit, rounding decides on which side of it a steady fault falls."""


class Repeater:
    def __init__(self, client: TargetClient, spent: Allowance) -> None:
        self._client, self._spent = client, spent

    def recurrence(
        self, request: Compare, findings: Sequence[Finding], judge: Callable[[Compare], Verdict]
    ) -> Recurrence:
        """Make the compared runs again: once if they fail alike, or else enough for a rate."""
        if (first := in_order(findings)[0]).kind == "crashes":  # a sweep has made it come again
            return Recurrence(True, tries=2, wrong=2)
        if why := self._why_not(request, first):
            return Recurrence(remark=why)
        spent, began = self._spent, time.monotonic()
        steps = sum(len(view.steps) for view in request.traces) * (request.check not in _OF_CALLS)
        seen = Recurrence(repeats=True, steps=steps)
        try:
            while seen.tries < _MOST_RUNS and not spent.is_spent:
                is_same, is_there, is_wrong = self._again(request, findings, judge, seen.tries)
                repeats = bool(seen.repeats and is_there)
                seen = Recurrence(repeats, seen.tries + 1, seen.wrong + is_wrong, steps=steps)
                if repeats and is_same:
                    break
                if repeats:
                    seen = dataclasses.replace(seen, remark="with another error each time")
                least = 2 if spent.is_erratic else _LEAST_RUNS
                if repeats and not (spent.repeated or spent.is_erratic):
                    least = _MOST_RUNS  # a common accident looks like this too
                if seen.tries >= least and time.monotonic() - began > _SECONDS_FOR_A_RATE:
                    break
        except (WorkerError, SetupError, Unsupported) as error:  # the failure must still be told
            remark = "the next run ended with: " + str(error).partition("\n")[0]
            repeats_so_far = seen.repeats if seen.tries > 1 else None
            seen = dataclasses.replace(seen, repeats=repeats_so_far, remark=remark)
        self._spent.repeated += seen.repeats is True
        self._spent.is_erratic |= seen.repeats is False
        return seen

    def _why_not(self, request: Compare, first: Finding) -> str:
        origins = [self._client.traces.origins.get(view.folder.name) for view in request.traces]
        plans = [origin.plan for origin in origins if origin]
        # Such a run would start from the old weights, and be compared with new ones.
        is_handed_over = len(plans) > 1 and any(plan.start_from for plan in plans)
        is_long = any(plan.feed for plan in plans) or first.kind == "hangs"
        if None in origins or is_handed_over or is_long:
            return "a run of this kind is not made twice"
        if self._spent.repeated >= _ENOUGH_REPEATED and not self._spent.is_erratic:
            return f"it was not run again after {self._spent.repeated} failures that all repeat"
        return "the time for running failures again is used up" if self._spent.is_spent else ""

    def _again(
        self,
        request: Compare,
        findings: Sequence[Finding],
        judge: Callable[[Compare], Verdict],
        turn: int,
    ) -> tuple[bool, bool, bool]:
        """Whether another run has the same error, has one in the same place, and has any."""
        first = in_order(findings)[0]
        if (verdict := self._example_again(request.traces[0], first)) is not None:
            is_there = any(finding.tensor == first.tensor for finding in verdict.findings)
            is_there |= _is_borderline([first], verdict)
            return is_there, is_there, is_there
        made = [self._client.record_again(view.folder.name, turn) for view in request.traces]
        pairs = list(zip(request.traces, made))
        if all(_is_a_copy(new, old.folder) for old, new in pairs):
            return True, True, True
        views = tuple(View(new.folder, old.steps) for old, new in pairs)
        verdict = judge(dataclasses.replace(request, traces=views))
        there = [f for f in verdict.findings if (f.step, f.subject) == (first.step, first.subject)]
        clear = [first, *(f for f in findings if f.step == first.step and f.excess >= _NEAR)]
        if there and all(_has_it_too(verdict, finding) for finding in clear):
            return True, True, True
        is_there = bool(there and not self._spent.is_erratic) or _is_borderline(findings, verdict)
        return False, is_there, is_there or bool(verdict.findings)

    def _example_again(self, view: View, first: Finding) -> Verdict | None:
        """Of a sweep through every operator, only the example with the wrong call is made again."""
        client = self._client
        scope, spec, plan, wrapper = client.traces.origins[view.folder.name]
        if not (plan.calls and plan.calls.sweep and (number := _EXAMPLE.search(first.module))):
            return None
        folder = client.workdir.made("calls")
        one = dataclasses.replace(plan.calls.sweep, folder=folder, start=int(number[1]), seconds=0)
        try:
            plan = dataclasses.replace(plan, calls=Logging(sweep=one))
            trace = client.record(scope, spec, plan, wrapper, turn=1)
            return client.ask_reference(scope, SiftCalls(folder, trace.numerics))
        finally:
            shutil.rmtree(folder)


def _is_a_copy(trace: Trace, folder: Path) -> bool:
    """Whether a run gave the same bits again, so that the reference need not judge it."""
    old = Trace.read(folder)
    if repr(trace.points()) != repr(old.points()) or trace.export_folder.exists():
        return False
    ours, theirs = (sorted(own.glob("*.safetensors")) for own in (trace.folder, folder))
    return len(ours) == len(theirs) and all(
        filecmp.cmp(one, other, shallow=False) for one, other in zip(ours, theirs)
    )


def is_steady(finding: Finding, other: Verdict) -> bool:
    """Whether the verdict on another try at the same work has this fault too, as large."""
    alike = [own for own in other.findings if own.subject == finding.subject]
    is_near = alike[0].excess < _NEAR if alike else other.closest > 1 / _NEAR
    return (finding.excess < _NEAR and is_near) or _has_it_too(other, finding)


def _has_it_too(other: Verdict, finding: Finding) -> bool:
    return any(f.subject == finding.subject and _is_as_large(f, finding) for f in other.findings)


def _is_borderline(findings: Sequence[Finding], other: Verdict) -> bool:
    """Whether two runs both lie so near their limits that rounding explains their verdicts."""
    worst = max((finding.excess for finding in other.findings), default=other.closest)
    return 1 / _NEAR < worst < _NEAR and all(finding.excess < _NEAR for finding in findings)


def _is_as_large(one: Finding, other: Finding) -> bool:
    if one.error is None or other.error is None or one.is_grave:
        return one.detail == other.detail
    # Rounding takes far less than the limit.
    near = math.isclose(one.error, other.error, rel_tol=0.02, abs_tol=(one.limit or 0) / 8)
    return near and one.module == other.module


def as_intermittent(findings: Sequence[Finding], seen: Recurrence) -> list[Finding]:
    """The findings, with the only cause that a failure which does not repeat can be given."""
    in_a_soak = seen.unit != "runs"

    def lead(finding: Finding) -> str:
        if finding.operator:
            return f", in the kernel of {finding.operator}"
        return "" if in_a_soak else "; --truestep-soak 5m looks for the operator and the rate"

    # Each operator is judged by itself, so one accident says nothing of the others.
    first = in_order(findings)[0]
    return [
        own.because(cause("intermittent", lead=lead(own)))
        if in_a_soak or own is first or own.stage != "operator"
        else own
        for own in findings
    ]
