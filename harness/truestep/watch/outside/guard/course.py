"""One job along its steps: what each look judged, and when each thing was last found sound."""

from __future__ import annotations

import collections
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from truestep.findings.timeline import Looked, Timeline
from truestep.protocol.guarded import SAVES, STEPS, Counts, Judged, JudgeLook, LookVerdict, Pulse
from truestep.watch.outside.guard.doubts import Doubts, Found
from truestep.watch.outside.guard.looks import FinishedLook

_MOST_LOOKS, _MOST_REMEMBERED = 400, 256
_BY_TURNS = ("combine", "update", "replicas")


class JobCourse:
    def __init__(self, title: str) -> None:
        self.title, self.doubts, self.judged = title, Doubts(), Judged()
        self._first: tuple[Path, ...] = ()
        self._earlier: tuple[Path, ...] = ()
        self.waiting: tuple[str, ...] = ()
        self.steps_judged = self.last_judged = 0
        self._looks: list[Looked] = []
        self._counts = Counts()
        self._sound: dict[str, collections.deque[int]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_MOST_REMEMBERED)
        )
        """By operator, or by link and kind of look, the first steps of the looks that found it
        sound. With a `?` before it, those that had no warning either."""

    def found_in(self, own: FinishedLook, verdict: LookVerdict) -> Iterator[Found]:
        """A look's findings, each with its place among the steps and the devices."""
        for name, link in verdict.links.items():
            for is_failure, part in ((True, link.verdict), (False, link.warnings)):
                for finding in part.findings:
                    process = own.processes.get(finding.rank or 0, own.first_process)
                    step = finding.step or own.look.first
                    subject = finding.operator if name == "kernels" else f"{name} {own.look.kind}"
                    sound = self._sound[subject if is_failure else f"?{subject}"]
                    back = own.look.shares if name in _BY_TURNS else 1
                    before = [at for at in sound if at < step]
                    placed = dataclasses.replace(
                        finding,
                        step=step,
                        sound_at=before[max(0, len(before) - back)] if before else None,
                        device=f"{process.device}, rank {process.rank} on {process.host}",
                    )
                    yield Found(name, placed, is_failure)

    def take(
        self, own: FinishedLook, verdict: LookVerdict, judged: Sequence[str], told: Sequence[Found]
    ) -> None:
        """`told` are those of the look's findings that count."""
        look = own.look
        for name in judged:
            link = verdict.links[name]
            if name == "kernels":
                wrong = {finding.operator for finding in link.verdict.findings}
                for operator in link.verdict.operators.keys() - wrong:
                    self._sound[operator].append(look.first)
            elif not link.verdict.findings:
                subject = f"{name} {look.kind}"
                self._sound[subject].append(look.first)
                self._sound[f"?{subject}"].extend([look.first] * (not link.warnings.findings))
        if look.kind != SAVES:
            self.waiting = look.waiting
            self._counts = look.counts if look.counts.losses else self._counts
        last = max(look.first, own.first_process.steps if look.kind == STEPS else 0)
        if look.kind == STEPS:
            self.steps_judged, self.last_judged = self.steps_judged + len(verdict.steps), last
        failed, warned = (
            tuple(dict.fromkeys(found.link for found in told if found.is_failure is is_failure))
            for is_failure in (True, False)
        )
        if judged or told:
            self._looks.append(
                Looked(look.first, last, look.reasons, tuple(judged), failed, warned)
            )
        if len(self._looks) > _MOST_LOOKS:
            self._looks = list(_thinned(self._looks))

    def request(self, own: FinishedLook) -> JudgeLook:
        return JudgeLook(own.paths, self._first, self._earlier)

    def put_away(self, own: FinishedLook, verdict: LookVerdict) -> None:
        """Remove a judged look's files, unless later looks are to be held against it."""
        spent, is_whole = own.paths, own.look.kind == STEPS and own.is_whole and verdict.steps
        if is_whole and not (self.doubts and self._earlier):
            spent = self._earlier if self._earlier != self._first else ()
            self._earlier = tuple(p.rename(p.with_name(f"kept.{p.name}")) for p in own.paths)
            self._first = self._first or self._earlier
            for log in (log for folder in self._earlier for log in folder.glob("calls*")):
                log.unlink()
        for folder in spent:
            shutil.rmtree(folder, ignore_errors=True)

    def timeline(self, pulse: Pulse) -> Timeline:
        return Timeline(
            self.title,
            max(pulse.steps, self.last_judged),
            self.steps_judged,
            tuple(self._looks),
            self._counts.losses,
            self._counts.rates,
            pulse.spent,
            pulse.unguarded_from or None,
            pulse.why,
        )


def _thinned(looks: Sequence[Looked]) -> Iterator[Looked]:
    """Join the neighbours that stand for fewest looks, but for where a finding first shows."""
    seen: set[tuple[str, ...]] = set()
    most = 2 * -(-sum(own.looks for own in looks) // len(looks))
    held: Looked | None = None
    for own in looks:
        is_news = (outcome := (*own.failed, "", *own.warned)) not in seen
        seen.add(outcome)
        if held and not is_news and held.looks + own.looks <= most:
            held = _joined(held, own)
        else:
            yield from [held] if held else ()
            held = own
    yield from [held] if held else ()


def _joined(one: Looked, other: Looked) -> Looked:
    reasons, judged, failed, warned = (
        tuple(dict.fromkeys((*getattr(one, name), *getattr(other, name))))
        for name in ("reasons", "judged", "failed", "warned")
    )
    return Looked(one.first, other.last, reasons, judged, failed, warned, one.looks + other.looks)
