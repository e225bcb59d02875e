"""Which nights of a shared history belong to one job.

A name from `--job` decides. Without one, a night continues the job that ran the same passes at
the same level on the same machines, with the same targets, more of them or fewer.
"""

from __future__ import annotations

import collections
import datetime
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from truestep.results.storage.history import Night, Series
from truestep.results.storage.records import TargetRecord

_WITHIN_A_DAY = datetime.timedelta(hours=36)
# The longest silence that is not news: at least this, and for a job with no rhythm yet.
_LEAST_SILENCE, _YOUNG_SILENCE = datetime.timedelta(days=2), datetime.timedelta(days=15)
_RHYTHM_NIGHTS = 10


@dataclass(eq=False)
class NightlyJob:
    nights: list[Night]
    name: str = ""

    @property
    def last(self) -> Night:
        return self.nights[-1]

    @property
    def telling(self) -> Night:
        """The last night that shows what the job runs, and where."""
        started = (n for n in reversed(self.nights) if any(t.backend for t in n.targets.values()))
        return next(started, self.last)

    def lineage(self, nights: Sequence[Night]) -> list[Night]:
        """The job's nights, after the nameless ones from before it began."""
        earlier = itertools.takewhile(lambda night: night is not self.nights[0], nights)
        return [*(night for night in earlier if not night.job.name), *self.nights]

    def is_overdue(self, now: datetime.datetime) -> bool:
        starts = [night.started for night in self.nights[-_RHYTHM_NIGHTS:]]
        pauses = [later - earlier for earlier, later in itertools.pairwise(starts)]
        allowed = max(2 * max(pauses), _LEAST_SILENCE) if len(pauses) > 1 else _YOUNG_SILENCE
        return now - starts[-1] > allowed

    def is_taken_over(self, nights: Sequence[Night]) -> bool:
        """Whether later nights have run each of the job's cases in the same place."""
        left = _series(self.last)
        for night in itertools.takewhile(lambda n: n is not self.last, reversed(nights)):
            left -= _series(night)
            if not left:
                return not self.last.job.name
        return False


def jobs_of(nights: Sequence[Night]) -> list[NightlyJob]:
    """The jobs that these nights belong to. The one that ran last comes last."""
    jobs: list[NightlyJob] = []
    for night in nights:
        job = _continued(jobs, night) or NightlyJob([])
        jobs = [other for other in jobs if other is not job]
        if _takes_turns(job, night):
            jobs.append(NightlyJob([job.nights.pop()]))
        job.nights.append(night)
        jobs.append(job)
    _name(jobs)
    return jobs


def _continued(jobs: Sequence[NightlyJob], night: Night) -> NightlyJob | None:
    name = night.job.name
    if name and (named := [job for job in jobs if job.last.job.name == name]):
        return named[0]
    fitting = [j for j in reversed(jobs) if not j.last.job.name and _fits(j.telling, night)]
    if len(fitting) > 1:
        cases = _cases(night)
        fitting.sort(key=lambda job: len(cases ^ _cases(job.telling)))
    same = [job for job in fitting if job.telling.targets.keys() == night.targets.keys()]
    # A job that is given a name keeps its past, and takes no other's.
    return next(iter(same if name else same or fitting), None)


def _fits(old: Night, new: Night) -> bool:
    before, now = old.targets.keys(), new.targets.keys()
    return (
        old.job.only == new.job.only
        and (old.level == new.level or not (before and now))
        and (before <= now or now <= before)
        and all(_is_alike(old.targets[name], new.targets[name]) for name in before & now)
    )


def _is_alike(old: TargetRecord, new: TargetRecord) -> bool:
    """Whether two records may be of one target. One that did not start has not said where it is."""
    elsewhere = old.backend and new.backend and old.machine != new.machine
    apart = old.configs and new.configs and old.configs.keys().isdisjoint(new.configs)
    return not (elsewhere or apart)


def _takes_turns(job: NightlyJob, night: Night) -> bool:
    """Whether the job's last night was a second job's.

    It was if it ran other cases between two like nights that are a day apart.
    """
    if night.job.name or len(job.nights) < 2:
        return False
    before, between = job.nights[-2:]
    return (
        between.complete
        and night.started - before.started < _WITHIN_A_DAY
        and _cases(before) == _cases(night) != _cases(between)
    )


def _name(jobs: Sequence[NightlyJob]) -> None:
    for job in jobs:
        night = job.telling
        parts = "+".join(sorted(night.targets)), night.level, night.job.only
        job.name = job.last.job.name or "/".join(filter(None, parts)) or "unnamed"
    uses = collections.Counter(job.name for job in jobs)
    numbers: collections.Counter[str] = collections.Counter()
    for job in sorted(jobs, key=lambda job: (not job.last.job.name, job.nights[0].name)):
        numbers[job.name] += 1
        if uses[job.name] > 1 and not job.last.job.name:
            job.name += f"/{numbers[job.name]}"


def _cases(night: Night) -> set[str]:
    return set().union(*night.outcomes.values())


def _series(night: Night) -> set[Series]:
    return {
        Series.of(case, night.targets[target])
        for target, outcomes in night.outcomes.items()
        for case in outcomes
    }
