"""One case's judge: it has traces compared, tells known failures from new ones, and fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Finding, Verdict
from truestep.findings.recurrence import Recurrence
from truestep.protocol.messages import Ask
from truestep.protocol.requests import Compare, View
from truestep.results.storage.bundle import FailedCheck
from truestep.results.storage.known import Excused, KnownFailure, sort_out
from truestep.runs.judging.diagnose import diagnosed
from truestep.runs.judging.excuses import Sorter
from truestep.runs.judging.messages import describe_findings
from truestep.runs.judging.rebuilds import RecordRun
from truestep.runs.judging.repeats import Repeater, as_intermittent
from truestep.spec import RunSpec
from truestep.trace import Trace

__tracebackhide__ = True


class Mismatch(AssertionError):
    """A check found a difference."""


def comparison(check: str, *traces: Trace, **settings: object) -> Compare:
    views = (View(trace.folder, tuple(step.number for step in trace.steps)) for trace in traces)
    return Compare(check, tuple(views), settings)


class Judge:
    def __init__(
        self,
        ask: Ask,
        where: str,
        known: Sequence[KnownFailure],
        repeater: Repeater | None = None,
    ) -> None:
        """`ask` reaches the reference, and `where` names the target in messages."""
        self.ask, self._where, self._known, self._repeater = ask, where, known, repeater
        self._sorter = Sorter(ask, known)
        self.verdict = Verdict()
        """All that this case's checks have found."""
        self.unexpected: list[Finding] = []
        """The case's findings that no known failure excuses."""
        self.known_hit: list[KnownFailure] = []
        self.failed_check: FailedCheck | None = None
        self.broken_rules: Sequence[str] = ()
        """What went wrong in the diagnosis of the failed check."""
        self.recurrence: Recurrence | None = None

    def aside(self) -> Judge:
        """A judge that excuses nothing, and whose findings do not count for the case."""
        return Judge(self.ask, self._where, ())

    def expect(self, known: Sequence[KnownFailure]) -> None:
        """From now on, excuse these known failures too."""
        self._known = [*self._known, *known]
        self._sorter = Sorter(self.ask, self._known)

    def compare(
        self,
        what: str,
        request: Compare,
        subject: Trace,
        record_outputs: Callable[[int], Path | None],
        log_calls: Callable[[Finding], Trace | None],
        record: RecordRun | None = None,
    ) -> Verdict:
        """Have the reference compare, and fail on what it finds."""
        verdict = self.ask(request)
        found = self._sorter.sort(request, verdict.findings)
        if unexpected := found.unexpected:
            if found.request != request:
                what = what if found.request.check == request.check else ""
                what = f"{what or 'with the CPU'}, allowing for the known failure"
                request, verdict.layers = found.request, []
            excused = tuple((f.stage, f.step, f.tensor) for f in found.beside)
            failed = FailedCheck(
                request.check,
                request.traces,
                request.settings,
                what,
                excused,
                None,
                request.imitating,
            )
            self.failed_check = failed
            if self._repeater:
                self.recurrence = self._repeater.recurrence(request, unexpected, self._wrong_in)
            if self.recurrence and self.recurrence.repeats is False:
                # Any diagnosis would fit a cause to an accident.
                told = as_intermittent(unexpected, self.recurrence)
                unexpected, known = sort_out(told, self._known)
            else:
                unexpected, known = self._diagnose(
                    request, unexpected, record_outputs, log_calls, record
                )
            found.known += known
        verdict.findings = [*unexpected, *(finding for finding, _ in found.known)]
        self._conclude(what, subject, verdict, unexpected, found.known)
        if not verdict.findings and verdict.judged <= verdict.blind:
            raise Unsupported(
                "too little could be judged: for most tensors, rounding noise is as large as "
                "the value"
            )
        return verdict

    def _wrong_in(self, request: Compare) -> Verdict:
        """The verdict on a repeated run, without the known failures."""
        verdict = self.ask(request)
        unexpected = self._sorter.sort(request, verdict.findings).unexpected
        return dataclasses.replace(verdict, findings=unexpected)

    def _diagnose(
        self,
        request: Compare,
        unexpected: list[Finding],
        record_outputs: Callable[[int], Path | None],
        log_calls: Callable[[Finding], Trace | None],
        record: RecordRun | None,
    ) -> tuple[list[Finding], list[Excused]]:
        """The findings with their causes, and those that these show to be known."""
        wrong_operators: set[str] = set()
        failed = self.failed_check
        assert failed is not None

        def outputs_at(step: int) -> Path | None:
            file = record_outputs(step)
            assert self.failed_check is not None
            folder = file and file.parent
            self.failed_check = dataclasses.replace(self.failed_check, outputs=folder)
            return file

        def wrong_calls(first: Finding) -> list[Finding]:
            if (logged := log_calls(first)) is None:
                return []
            calls = comparison("operators", logged)
            wrong, _ = sort_out(self.ask(calls).findings, self._known)
            if wrong:
                self.failed_check = dataclasses.replace(failed, calls=calls.traces[0])
            wrong_operators.update(finding.operator for finding in wrong)
            return wrong

        unexpected, self.broken_rules = diagnosed(
            self.ask, request, unexpected, outputs_at, wrong_calls, record
        )
        if len(wrong_operators) == 1:  # a second kernel is a second fault
            return self._sorter.after_a_kernel(unexpected)
        return unexpected, []

    def report_rare(self, check: str, trace: Trace, verdict: Verdict, seen: Recurrence) -> None:
        """Fail on what `check` found in one of a soak's repeats, and not in the others."""
        self.recurrence = seen
        self.failed_check = FailedCheck(check, comparison(check, trace).traces, {}, "", ())
        verdict.findings = as_intermittent(verdict.findings, seen)
        self.report("", trace, verdict)

    def report(self, what: str, subject: Trace | RunSpec, verdict: Verdict) -> None:
        """Fail unless every finding is a known failure; the case then goes on."""
        self._conclude(what, subject, verdict, *sort_out(verdict.findings, self._known))

    def _conclude(
        self,
        what: str,
        subject: Trace | RunSpec,
        verdict: Verdict,
        unexpected: list[Finding],
        known: Sequence[Excused],
    ) -> None:
        self.verdict.absorb(verdict)
        self.unexpected += unexpected
        hit = {entry.origin: entry for entry in (*self.known_hit, *(e for _, e in known))}
        self.known_hit[:] = hit.values()
        if unexpected:
            shown = dataclasses.replace(verdict, findings=unexpected)
            told = what, self._where, subject, self.broken_rules, self.recurrence
            raise Mismatch(describe_findings(shown, *told))
        self.recurrence = None

    def is_known(self, error: WorkerError) -> bool:
        """Whether a known failure expects the stack to raise this."""
        entries = [entry for entry in self._known if entry.expects_exception(error.exception)]
        self.known_hit += entries[:1]
        return bool(entries)
