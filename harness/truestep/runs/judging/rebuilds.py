"""Explaining a wrong step by having the target build it again in other ways.

Whatever looks into a compiled graph changes it. So each new build is judged like any other run,
and what it shows counts only together with whether it is still wrong.
"""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
from collections.abc import Callable, Sequence

from truestep.findings import Finding, in_order
from truestep.findings.causes import cause
from truestep.protocol.messages import Ask
from truestep.protocol.requests import TAPS_FILE, Compare, Diagnosis, FindModule, Plan, View
from truestep.spec import RunSpec
from truestep.trace import Trace

RecordRun = Callable[[RunSpec, Plan], Trace]
_CLEAR_EXCESS = 2
"""Nearer to its limit, a fault comes and goes with the rounding of each build."""
_STEPS_TO_BE_SURE = 5
"""How many further steps a build must get right, lest a race pass for a fault of the other."""


def refined(
    ask: Ask, record: RecordRun, comparison: Compare, findings: Sequence[Finding], so_far: Diagnosis
) -> Diagnosis:
    """`so_far`, with what other builds of the first bad step add to it."""
    first = in_order(findings)[0]
    is_of_a_pass = first.stage in ("forward", "gradient", "evaluation")
    if not (is_of_a_pass and comparison.check in ("gradients", "evaluations")):
        return so_far
    step = _BadStep(ask, record, comparison, findings)
    modules: Sequence[tuple[str, str]] = ()
    # First, since a new build may drop the graphs that the run had.
    if step.follows_other_builds and not step.repeats():
        return so_far
    if so_far.wants_outputs and not so_far.module:
        tapped = step.built_alone(taps=())
        found = ask(FindModule(tapped.folder, first.step, tapped.folder / TAPS_FILE, tapped=True))
        if step.is_wrong(tapped):
            why = so_far.cause or found.cause
            if found.modules and not why and first.stage != "gradient":
                why = cause("forward_after_modules", module=found.modules[-1][1])
            return dataclasses.replace(so_far, cause=why, module=found.module)
        modules = found.modules
    if first.excess < _CLEAR_EXCESS:
        return so_far
    if step.follows_other_builds and step.stays_right():
        return dataclasses.replace(so_far, cause=cause("recompiled"), module="")
    if modules and step.repeats() and step.stays_right(taps=()):
        name, label = step.mended_by(modules)
        why = so_far.cause or cause("fused_wrongly", module=label)
        return dataclasses.replace(so_far, cause=why, module=name)
    return so_far


class _BadStep:
    """Each of its runs has a variant, so a plugin that keeps graphs by their spec builds anew."""

    def __init__(
        self, ask: Ask, record: RecordRun, comparison: Compare, findings: Sequence[Finding]
    ) -> None:
        self._ask, self._record, self._comparison = ask, record, comparison
        self._wrong = {(finding.stage, finding.tensor) for finding in findings}
        self._number = in_order(findings)[0].step
        self._evaluates = comparison.check == "evaluations"
        trace = Trace.read(comparison.traces[0].folder)
        self._as_it_was = self._alone = trace.spec
        is_ragged = trace.workload.shapes > 1 and not trace.spec.one_shape
        self.follows_other_builds = is_ragged or trace.compiled
        """Whether it may. torch.compile keeps a function's graphs from one case to the next."""
        if is_ragged:
            batches = {step.number: step.batch for step in trace.steps}
            if self._evaluates:
                batches = {each.state.step: each.batch for each in trace.evaluations}
            shape = batches[self._number] % trace.workload.shapes
            self._alone = trace.spec.replace(one_shape=True, shape=shape)

    def _plan(self, further: int = 0, taps: tuple[str, ...] | None = None) -> Plan:
        steps = self._number + further
        evaluate = tuple(range(self._number, steps + 1)) if self._evaluates else ()
        return Plan(steps, evaluate=evaluate, taps=taps)

    def repeats(self) -> bool:
        spec = self._as_it_was.with_variant("repeated", "once")
        return self.is_wrong(self._record(spec, self._plan()))

    def built_alone(self, taps: tuple[str, ...] | None = None, further: int = 0) -> Trace:
        """As many steps, all in the bad step's shape, with a graph that no other run has used."""
        name = hashlib.sha256(repr(taps).encode()).hexdigest()[:8]
        return self._record(self._alone.with_variant("rebuilt", name), self._plan(further, taps))

    def stays_right(self, taps: tuple[str, ...] | None = None) -> bool:
        survives_its_step = self._alone.rate < 1
        return not self.is_wrong(self.built_alone(taps, _STEPS_TO_BE_SURE * survives_its_step))

    def is_wrong(self, trace: Trace) -> bool:
        """Whether it has one of the findings, at the bad step or later."""
        steps = tuple(step.number for step in trace.steps if step.number >= self._number)
        request = dataclasses.replace(self._comparison, traces=(View(trace.folder, steps),))
        return any((f.stage, f.tensor) in self._wrong for f in self._ask(request).findings)

    def mended_by(self, modules: Sequence[tuple[str, str]]) -> tuple[str, str]:
        """The first module whose output must be kept for the step to be right.

        The step is known to be right when all are kept, and wrong when none is.
        """
        names = [name for name, _ in modules]

        def is_wrong_from(start: int) -> bool:
            return self.is_wrong(self.built_alone(tuple(names[start:])))

        return modules[bisect.bisect_left(range(1, len(names)), True, key=is_wrong_from)]
