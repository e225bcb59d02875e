"""Taking in each look's verdict, and telling of a finding once, as soon as it is sure."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.findings import Verdict
from truestep.findings.phrases import listed
from truestep.protocol.guarded import LookVerdict
from truestep.protocol.watched import LINKS, LinkVerdict, Process
from truestep.results.storage.known import KnownFailure
from truestep.watch.outside import text
from truestep.watch.outside.guard.course import JobCourse
from truestep.watch.outside.guard.doubts import Found
from truestep.watch.outside.guard.ledger import LinkLedger
from truestep.watch.outside.guard.looks import FinishedLook
from truestep.watch.outside.judging import entries_for, keep_repeats
from truestep.watch.outside.verdict import Link, sort_link

_MOST_TOLD = 200


class Findings:
    def __init__(
        self, known: Sequence[KnownFailure], strict: bool, kept: Path, tell: Callable[[str], None]
    ) -> None:
        """The programs that repeat a wrong call go into the folder `kept`."""
        self._known, self._strict, self._kept, self._tell = known, strict, kept, tell
        self._ledgers = {name: LinkLedger() for name in LINKS}
        self.courses: dict[Path, JobCourse] = {}
        self._told: set[tuple[object, ...]] = set()
        self._repeats: list[str] = []
        self._processes: list[Process] = []
        self.has_failed = self.has_news = False

    def course_of(self, own: FinishedLook) -> JobCourse:
        if own.job not in self.courses:
            self.courses[own.job] = JobCourse(own.first_process.title)
        return self.courses[own.job]

    def take(self, own: FinishedLook, verdict: LookVerdict) -> None:
        course, look, self._processes = self.course_of(own), own.look, [own.first_process]
        how = look.first, look.kind, own.is_whole and bool(verdict.steps)
        judged = [
            name for name, link in verdict.links.items() if self._ledgers[name].take(link, *how)
        ]
        found = list(course.found_in(own, verdict))
        if len(self.courses) > 1:
            found = [_of_its_job(each, course.title) for each in found]
        new = [each for each in found if each.key not in self._told]
        cleared = judged if len(verdict.steps) > 1 else ()
        sure = list(course.doubts.sift(new, cleared, "start" in look.reasons, len(verdict.steps)))
        kernels = verdict.links.get("kernels", LinkVerdict())
        if any(each.link == "kernels" for each in sure):
            self._keep_repeats(own, kernels, sure)
        self._report(sure)
        course.take(own, verdict, judged, [each for each in found if each.key in self._told])

    def _keep_repeats(self, own: FinishedLook, kernels: LinkVerdict, sure: Sequence[Found]) -> None:
        operators = {each.finding.operator for each in sure}
        with_calls = (finding for finding in kernels.verdict.findings if finding.call)
        programs = [p for f, p in zip(with_calls, kernels.scripts) if f.operator in operators]
        self._kept.mkdir(parents=True, exist_ok=True)
        where = own.paths[0], self._kept / "kernels", own.first_process.python
        self._repeats += keep_repeats(programs, *where, first=len(self._repeats) + 1)

    def settle(self) -> None:
        """The command has ended, so no look will clear a doubt any more."""
        for course in self.courses.values():
            for group, is_enough in course.doubts.standing():
                if is_enough:
                    self._report(group)
                else:
                    first = group[0].finding
                    said = f"at step {first.step:,}, {first.tensor} {first.detail}"
                    self._ledgers[group[0].link].note(f"{said}; too few looks followed to be sure")

    def _report(self, sure: Sequence[Found]) -> None:
        for name in dict.fromkeys(each.link for each in sure):
            own = [each for each in sure if each.link == name]
            failures, warnings = (
                Verdict([each.finding for each in own if each.is_failure is is_failure])
                for is_failure in (True, False)
            )
            link = self._sorted(name, LinkVerdict(failures, warnings))
            for each in own:
                self._ledgers[name].add(each.finding, each.is_failure)
            if len(self._told) < _MOST_TOLD and (lines := list(text.findings_of(link))):
                self._tell("\n".join(lines))
            self._told.update(each.key for each in own)
            self.has_failed |= link.outcome == "failed"
            self.has_news = True

    def _sorted(self, name: str, judged: LinkVerdict) -> Link:
        link = sort_link(
            name, judged, entries_for(name, self._known, self._processes), self._strict
        )
        return dataclasses.replace(link, repeats=self._repeats) if name == "kernels" else link

    def links(self, gaps: tuple[str, ...], is_over: bool) -> dict[str, Link]:
        """`gaps` are those of every link."""
        waiting = [name for course in self.courses.values() for name in course.waiting]
        why = "the job did not finish" if is_over else "that waits until the job has finished"
        called = (f"{listed(waiting, 4)}, which must be called, since {why}",) * bool(waiting)
        return {
            name: self._sorted(name, ledger.summed(gaps + called * (name == "backward")))
            for name, ledger in self._ledgers.items()
        }


def _of_its_job(found: Found, title: str) -> Found:
    line = f"{found.finding.line or 'a step'} of `{title}`"
    return dataclasses.replace(found, finding=dataclasses.replace(found.finding, line=line))
