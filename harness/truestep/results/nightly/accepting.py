"""What `truestep accept` can take: only what a report of the same digest shows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truestep.errors import SetupError
from truestep.results.report import words
from truestep.results.report.digest import Digest
from truestep.results.storage.history import Past, Retired, Series


class Flag(NamedTuple):
    name: str
    """The name that a pattern is matched against."""
    loss: str
    subject: Series | Retired
    night: str = ""
    """The night on which the new state began, if the subject is a series."""

    def __str__(self) -> str:
        verb = "accepted" if isinstance(self.subject, Series) else "retired"
        return f"{verb} {self.name}: {self.loss}"


def choose(past: Past, digests: Sequence[Digest], patterns: Sequence[str]) -> list[Flag]:
    flagged = {flag.subject: flag for digest in digests for flag in _flags(past, digest)}
    chosen = {} if patterns else flagged
    # A job that still runs on time is retired only by its whole name.
    jobs = {flag.name: flag for flag in map(_job, digests)}
    for pattern in patterns:
        regex = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
        matches = [flag for flag in flagged.values() if regex.search(flag.name)]
        exact = [flag for flag in (*matches, *jobs.values()) if flag.name == pattern]
        if not matches and not exact:
            names = "".join(f"\n  {words.one_line(f.name)}" for f in flagged.values()) or " none"
            raise SetupError(f"no flagged case matches {pattern!r}. Flagged cases:{names}")
        chosen.update({flag.subject: flag for flag in exact or matches})
    return list(chosen.values())


def _flags(past: Past, digest: Digest) -> Iterator[Flag]:
    for trend in digest.having("slower"):
        began = past.nights[next(p.night for p in trend.points if p.level == trend.level)]
        loss = f"{trend.loss} on {words.ran_on(trend.target)}"
        loss += "".join(f". {line}" for line in digest.doubts(trend))
        yield Flag(trend.case.id, loss, Series.of(trend.case.id, trend.target), began.name)
    for trend in digest.having("heavier"):
        assert trend.rise
        began = past.nights[next(p.night for p in trend.rise.points if p.level == trend.rise.level)]
        series = Series.of(trend.case.id, trend.target).of_memory()
        loss = f"{trend.memory_loss} on {words.ran_on(trend.target)}"
        yield Flag(trend.case.id, loss, series, began.name)
    for change in digest.changes.get("dropped", ()):
        series = Series.of(change.case.id, digest.targets[change.case.target])
        yield Flag(change.case.id, "unsupported", series, digest.night)
    for change in digest.changes.get("unrun", ()):
        yield Flag(change.case.id, "it failed when last run", Retired(change.night, change.case.id))
    for target in digest.missing:
        yield Flag(f"target {target.name}", target.story, Retired(target.night, target.name))
    if digest.is_overdue:
        yield _job(digest)


def _job(digest: Digest) -> Flag:
    loss = f"last run on {words.day(digest.started)}. {digest.headline}"
    return Flag(f"job {digest.job}", loss, Retired(digest.night))
