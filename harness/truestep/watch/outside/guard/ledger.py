"""The sum of all looks at one link, which stays small however long the job runs."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from truestep.findings import Finding, Verdict
from truestep.findings.phrases import count
from truestep.protocol.guarded import LAST, STEPS
from truestep.protocol.watched import LinkVerdict

_MOST_FINDINGS, _MOST_NOTES, _MOST_GAPS = 200, 12, 32
_LASTING = 3
"""A gap in so many of the last looks is taken to stay."""


def _form(text: str) -> str:
    return re.sub(r"\d[\d.,e+-]*", "", text)


@dataclasses.dataclass
class _Trouble:
    text: str
    since: int
    was_in_the_first: bool
    looks: int = 0
    in_a_row: int = 0


class LinkLedger:
    def __init__(self) -> None:
        self.verdict, self.warnings = Verdict(), Verdict()
        self._first: LinkVerdict | None = None
        self._idle = LinkVerdict(unjudged="no look has reached it")
        self._looks = self._tries = 0
        self._troubles: dict[str, _Trouble] = {}
        self._last_gaps: tuple[str, ...] = ()
        self._more = ""
        self._notes: set[str] = set()

    def take(self, link: LinkVerdict, step: int, kind: str, is_whole: bool) -> bool:
        """Add all but the findings, and return whether the look has judged the link."""
        is_of_steps, is_last = kind == STEPS, kind == LAST
        is_judged = link.applies and not link.unjudged and bool(link.verdict.judged)
        for line in (*link.verdict.notes, *link.warnings.notes):
            self.note(line, is_late=self._first is not None and is_of_steps)
        self.verdict.absorb(dataclasses.replace(link.verdict, findings=[], notes=[], tried=[]))
        if is_judged:
            # A probe at the job's end adds to what the steps showed.
            is_more = self._first is not None and link.summary and is_last
            self._more, self._looks = link.summary if is_more else "", self._looks + (not is_more)
            self._first = self._first or link
        elif is_of_steps and is_whole and (link.applies or not self._tries):
            self._idle = link
        if not is_of_steps:
            self._last_gaps = (*self._last_gaps, *link.gaps)[:_MOST_GAPS]
        elif is_whole and not link.had_only_zeros:  # `objective` fails if that lasts
            self._take_troubles(link, step)
        return is_judged

    def note(self, line: str, is_late: bool = False) -> None:
        form = _form(line.partition(": ")[0])  # what follows is a list that differs by look
        is_new = form not in self._notes
        if is_new and len(self._notes) < _MOST_NOTES * (1 if is_late else 3):
            self._notes.add(form)
            self.verdict.note(line)

    def _take_troubles(self, link: LinkVerdict, step: int) -> None:
        self._tries += 1
        texts = [f"the rest, since {link.unjudged}"] if link.unjudged else link.gaps
        now = {_form(text): text for text in texts if link.applies}
        for form, text in now.items():
            if form in self._troubles or len(self._troubles) < _MOST_GAPS:
                own = self._troubles.setdefault(form, _Trouble(text, step, self._tries == 1))
                own.since = own.since if own.in_a_row else step
                own.looks, own.in_a_row = own.looks + 1, own.in_a_row + 1
        for form in self._troubles.keys() - now.keys():
            self._troubles[form].in_a_row = 0

    def add(self, finding: Finding, is_failure: bool) -> None:
        own = (self.verdict if is_failure else self.warnings).findings
        if len(own) < _MOST_FINDINGS or all(finding.kind != other.kind for other in own):
            own.append(finding)

    def _gaps(self) -> Iterator[tuple[str, bool]]:
        """What some looks left out, and whether that is a gap of the whole job."""
        for own in self._troubles.values():
            is_usual = own.looks > 1 and (own.was_in_the_first or 2 * own.looks > self._tries)
            if is_usual or own.looks == self._tries:
                yield own.text, True
            elif own.in_a_row >= _LASTING:
                yield f"from step {own.since:,} on, {own.text}", True
            else:
                yield f"{own.looks} of {count(self._tries, 'look')} left out {own.text}", False

    def summed(self, gaps: tuple[str, ...]) -> LinkVerdict:
        """`gaps` are those of the whole command."""
        verdict = dataclasses.replace(self.verdict, notes=list(self.verdict.notes))
        has_found = verdict.findings or self.warnings.findings
        if self._first is None and not has_found:
            return dataclasses.replace(self._idle, verdict=verdict, warnings=self.warnings)
        troubles = list(self._gaps())
        verdict.notes += [text for text, is_a_gap in troubles if not is_a_gap]
        own = (text for text, is_a_gap in troubles if is_a_gap)
        first = self._first or LinkVerdict()
        summary = first.summary
        if self._looks > 1:
            summary = f"{count(self._looks, 'look')}; in the first, {summary}"
        summary += f"; at the end, {self._more}" * bool(self._more)
        every = (*own, *self._last_gaps, *gaps)
        return LinkVerdict(verdict, self.warnings, summary, gaps=every, trains=first.trains)
