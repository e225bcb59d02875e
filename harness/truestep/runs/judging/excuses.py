"""Telling the findings that known failures explain from those of a second fault.

A check reports a tensor once, so a known finding would hide all else that is wrong with it. The
CPU therefore imitates the known fault and compares again. Where it cannot, each later step is
judged by itself.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from truestep.errors import Unsupported
from truestep.findings import STAGES, Finding, imitated, in_order
from truestep.findings.causes import Cause
from truestep.findings.imitated import STATE_STAGES, Imitation
from truestep.protocol.messages import Ask
from truestep.protocol.requests import Attribute, Compare, View
from truestep.results.storage.known import Excused, KnownFailure, sort_out
from truestep.trace import TraceFile

_STEP_BY_STEP = ("gradients", "buffers", "updates")
_DRIFT = ("over_limit", "not_bit_exact", "should_be_zero", "should_not_move")
"""The kinds of finding that two runs show once they have parted."""


@dataclass
class Sorted:
    request: Compare
    """The comparison that gives the unexpected findings."""
    unexpected: list[Finding] = field(default_factory=list)
    known: list[Excused] = field(default_factory=list)
    beside: list[Finding] = field(default_factory=list)
    """The known findings that `request` still gives."""


class Sorter:
    def __init__(self, ask: Ask, entries: Sequence[KnownFailure]) -> None:
        self._ask, self._entries = ask, entries
        self._named = {(e.cause, stage) for e in entries if e.cause for stage in e.stages}
        self._imitated = {imitation.cause for imitation in imitated.known()}

    def sort(self, request: Compare, findings: Sequence[Finding]) -> Sorted:
        if not (findings and self._entries):
            return Sorted(request, list(findings))
        if request.check == "same":
            return self._two_runs(self._match(request, findings))
        allowing, explained, rest = self._imitate(request, findings)
        result = Sorted(request)
        self._enter(result, explained)
        if result.unexpected:
            return result
        others = self._match(allowing, rest)
        if not others.unexpected and request.check in _STEP_BY_STEP:
            others = self._later_steps(others)
        return dataclasses.replace(others, known=result.known + others.known)

    def after_a_kernel(self, diagnosed: Sequence[Finding]) -> tuple[list[Finding], list[Excused]]:
        """The unexpected and the known findings, once another run has shown a kernel wrong."""
        first = in_order(diagnosed)[0]
        if first.cause != "wrong_kernel" or not self._expects(first):
            return list(diagnosed), []
        told = {finding: finding.because(Cause(first.cause, first.hint)) for finding in diagnosed}
        _, known = sort_out(list(told.values()), self._entries)
        return [finding for finding in told if not self._expects(told[finding])], known

    def _expects(self, finding: Finding) -> bool:
        return any(entry.expects(finding) for entry in self._entries)

    def _enter(self, result: Sorted, findings: Sequence[Finding]) -> None:
        unexpected, known = sort_out(findings, self._entries)
        result.unexpected += unexpected
        result.known += known
        result.beside += [finding for finding, _ in known]

    def _match(self, request: Compare, findings: Sequence[Finding]) -> Sorted:
        """Match findings to known failures by what they say, and then by their diagnosed causes."""
        self._enter(result := Sorted(request), findings)
        # A rule only guesses at a cause that an imitation can prove.
        usable = {(c, s) for c, s in self._named if c not in self._imitated or s in STATE_STAGES}
        stages = {stage for _, stage in usable}
        if not any(finding.stage in stages for finding in result.unexpected):
            return result
        asked, result.unexpected = in_order(result.unexpected), []
        for plain, told in zip(asked, self._ask(Attribute(request, tuple(asked))).findings):
            if (told.cause, told.stage) in usable and self._expects(told):
                self._enter(result, [told])
            else:
                result.unexpected.append(plain)
        return result

    def _imitate(
        self, request: Compare, findings: Sequence[Finding]
    ) -> tuple[Compare, list[Finding], Sequence[Finding]]:
        """The comparison with the faults that fit, what they explain, and what it still finds."""
        explained: list[Finding] = []
        untried = [each for each in imitated.known() if request.check in each.checks]
        while True:
            stages = {finding.stage for finding in findings} - set(STATE_STAGES)
            untried = [i for i in untried if any((i.cause, s) in self._named for s in stages)]
            if not (found := self._best(request, findings, untried)):
                return request, explained, findings
            chosen, request, rest = found
            spec = TraceFile.read(request.traces[0].folder).spec
            explained += [f.because(chosen[0].cause_in(spec)) for f in _mended(findings, rest)]
            untried = [i for i in untried if all(i.cause != other.cause for other in chosen)]
            findings = rest

    def _best(
        self, request: Compare, findings: Sequence[Finding], untried: Sequence[Imitation]
    ) -> tuple[Sequence[Imitation], Compare, list[Finding]] | None:
        """The imitations that fit best, the comparison with them, and what it still finds.

        They are the form that leaves the least, of the first cause that mends more than it breaks.
        """
        causes = dict.fromkeys(each.cause for each in untried)
        trials = [[[each] for each in untried if each.cause == cause] for cause in causes]
        if len(causes) > 1:  # two faults in the same numbers may each mend too little
            trials.append([[each for each in untried if not each.form]])
        for forms in trials:
            fits = []
            for chosen in forms:
                names = (*request.imitating, *(each.name for each in chosen))
                allowing = dataclasses.replace(request, imitating=names)
                try:
                    rest = self._ask(allowing).findings
                except Unsupported:
                    continue
                if len(_mended(findings, rest)) > _broken(findings, rest):
                    fits.append((chosen, allowing, rest))
                if all(finding.stage in STATE_STAGES for finding in rest):
                    break
            if fits:
                return min(fits, key=lambda fit: sum(f.error or 1.0 for f in fit[2]))
        return None

    def _later_steps(self, result: Sorted) -> Sorted:
        """Judge the excused tensors again at each step after the one where they failed."""
        excused = {
            (f.stage, f.tensor): (f, e) for f, e in result.known if f.stage not in STATE_STAGES
        }
        view = result.request.traces[0]
        first = min((finding.step for finding, _ in excused.values()), default=math.inf)
        for step in (step for step in view.steps if step > first):
            alone = dataclasses.replace(result.request, traces=(View(view.folder, (step,)),))
            every = self._ask(alone).findings
            hidden = [
                finding
                for finding in every
                if (earlier := excused.get((finding.stage, finding.tensor)))
                and earlier[0].step < finding.step
                and not _follows(finding, earlier[1])
            ]
            if unexpected := self._match(result.request, hidden).unexpected:
                beside = [finding for finding in every if finding not in unexpected]
                return Sorted(alone, unexpected, result.known, beside)
        return result

    def _two_runs(self, result: Sorted) -> Sorted:
        """Sort the findings between two runs.

        Once a known fault has parted them, only the CPU can say what else is wrong.
        """
        request = result.request
        if self._can_imitate(result.unexpected, "buffer"):
            for view in request.traces:
                own = self._own("buffers", view)
                if own.known and own.unexpected:
                    return own
                causes = {finding.tensor: finding for finding, _ in own.known}
                self._pass_on(result, {f: causes.get(f.tensor) for f in result.unexpected})
        steps = in_order([*result.beside, *result.unexpected])
        parted = next((f for f in steps if f.stage != "buffer"), None)
        if parted is None or not (parted.cause or self._can_imitate([parted], "update")):
            return result
        own = self._own("updates", request.traces[0])
        source = parted if parted in result.beside else next((f for f, _ in own.known), None)
        if source is None:
            return result
        result.known += own.known
        if not (own.unexpected or TraceFile.read(request.traces[0].folder).spec.dropout):
            own = self._own("gradients", request.traces[0])
        if own.unexpected:
            return dataclasses.replace(own, known=result.known)
        # A diagnosed cause has already had its say on the findings beside the first.
        followers = [
            finding
            for finding in result.unexpected
            if finding.kind in _DRIFT
            and _place(finding) >= _place(parted)
            and not (source is parted and _place(finding) == _place(parted))
        ]
        self._pass_on(result, dict.fromkeys(followers, source))
        return result

    def _can_imitate(self, findings: Sequence[Finding], stage: str) -> bool:
        is_named = any((cause, stage) in self._named for cause in self._imitated)
        return is_named and any(finding.stage == stage for finding in findings)

    def _own(self, check: str, view: View) -> Sorted:
        """Judge one of two compared runs against the CPU, and sort its findings."""
        request = Compare(check, (view,))
        try:
            return self.sort(request, self._ask(request).findings)
        except Unsupported:
            return Sorted(request)

    def _pass_on(self, result: Sorted, sources: dict[Finding, Finding | None]) -> None:
        """Give unexpected findings the cause of those that they follow from."""
        findings, result.unexpected = result.unexpected, []
        for finding in findings:
            source = sources.get(finding)
            cause = Cause(source.cause, source.hint) if source else None
            self._enter(result, [finding.because(cause)])


def _place(finding: Finding) -> tuple[int, int]:
    return finding.step, list(STAGES).index(finding.stage)


def _mended(findings: Sequence[Finding], rest: Sequence[Finding]) -> list[Finding]:
    """The findings that in `rest` are gone, come later, or are less than half as far off."""
    now = {(finding.stage, finding.tensor): finding for finding in reversed(in_order(rest))}

    def is_mended(old: Finding) -> bool:
        new = now.get((old.stage, old.tensor))
        if new is None or new.step != old.step:
            return new is None or new.step > old.step
        return old.error is not None and new.error is not None and new.error < old.error / 2

    return [f for f in findings if f.stage not in STATE_STAGES and is_mended(f)]


def _broken(findings: Sequence[Finding], rest: Sequence[Finding]) -> int:
    """How many of `rest` are new, or come earlier now."""
    was = {(finding.stage, finding.tensor): finding.step for finding in findings}
    return sum(
        f.step < was.get((f.stage, f.tensor), math.inf) for f in rest if f.stage != "optimizer"
    )


def _follows(finding: Finding, entry: KnownFailure) -> bool:
    """Whether an entry's factor at one step accounts for this finding at a later one."""
    if entry.factor is None or finding.error is None:
        return False
    if finding.stage not in ("forward", "gradient"):
        return True  # moments and running means carry a fault on, and its factor changes
    noise = 2 * (finding.limit or 0) * max(1, abs(entry.factor))
    return finding.factor is None and abs(finding.error - abs(entry.factor - 1)) <= noise
