"""What changed on each job's last night, and since when each failure has lasted."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from truestep.errors import SetupError
from truestep.results.nightly import trends
from truestep.results.nightly.jobs import NightlyJob, jobs_of
from truestep.results.report.changes import CHANGES, change_of
from truestep.results.report.digest import Change, Digest, MissingTarget, suite_of
from truestep.results.report.levels import Trend
from truestep.results.storage.history import Night, Past, Series
from truestep.results.storage.records import CaseRecord, Outcome

RECENT_NIGHTS = 21
_WORST_FIRST = ("failed", "error", "slower", "passed", "known", "unsupported")


def digest(past: Past, name: str | None = None) -> Digest:
    """The digest of the job `name`, or of the one that ran last.

    Every other job's is in `others`.
    """
    jobs = jobs_of(past.nights)
    main = next((job for job in reversed(jobs) if name in (None, job.name)), None)
    if main is None:
        names = ", ".join(sorted(job.name for job in jobs))
        raise SetupError(f"the history has no job {name!r}; give --job one of: {names}")
    lines = trends.lines(past)
    everything = {series: line.trend() for series, line in lines.items()}
    result, now = _of_job(past, main, everything), past.nights[-1].started
    shown = {Series.of(trend.case.id, trend.target) for trend in result.trends}
    for job in reversed(jobs):
        is_over = job.is_overdue(now) and job.is_taken_over(past.nights)
        if job is main or is_over or past.is_retired(job.last):
            continue
        other = _of_job(past, job, everything)
        result.others.append(other)
        for trend in other.trends:
            if (series := Series.of(trend.case.id, trend.target)) not in shown:
                shown.add(series)
                result.trends.append(replace(trend, job=job.name))
    result.warnings = past.warnings
    return result


def _of_job(past: Past, job: NightlyJob, everything: Mapping[Series, Trend]) -> Digest:
    tonight, lineage = job.last, job.lineage(past.nights)
    run = past.run_of(tonight)
    own = list(_trends(past, job, lineage, everything))
    changes: dict[str, list[Change]] = collections.defaultdict(list)
    drift, recent = [], {}
    for target in tonight.targets:
        ran = [n for n in lineage[:-1] if target in n.targets and target not in n.stopped]
        if ran and tonight.targets[target].backend:
            differences = ran[-1].differences(tonight, target)
            drift += [f"{target}: {', '.join(differences)}"] if differences else []
        alike = _alike(lineage, target)
        cases = [case for case in run.cases if case.target == target]
        for kind, change in (*_changes(past, alike, target, cases), *_unrun(past, job, target)):
            changes[kind].append(change)
        nights = [night for night in job.nights if night in alike][-RECENT_NIGHTS:]
        recent.update(_recent(nights, target, _slow_nights(past, own, target)))
    return Digest(
        run,
        {kind: changes[kind] for kind in CHANGES if kind in changes},
        own,
        [night.started for night in past.nights],
        drift,
        recent,
        job=job.name,
        night=tonight.name,
        before=past.nights.index(lineage[-2]) if len(lineage) > 1 else None,
        missing=list(_missing(past, job)),
        unread=[name for name in past.unread if name > tonight.name],
        is_overdue=job.is_overdue(past.nights[-1].started),
    )


def _trends(
    past: Past, job: NightlyJob, lineage: Sequence[Night], everything: Mapping[Series, Trend]
) -> Iterator[Trend]:
    """The trends that the job measured, or that nobody has measured in its place since it began."""
    measured = {series for night in job.nights for series in night.benchmarks}
    places = {Series.of(name, target) for name, target in job.telling.targets.items()}
    tonight = past.nights.index(job.last)
    for series, trend in everything.items():
        last = past.nights[trend.points[-1].night]
        is_here = Series.of(trend.target.name, trend.target) in places
        is_left = is_here and last.level == job.last.level and not past.is_retired(last)
        if series in measured or (is_left and last in lineage):
            since = (night for night in job.nights if night.name >= last.name)
            is_retired = any(past.is_retired(night, trend.target.name) for night in since)
            is_absent = trend.points[-1].night < tonight
            if is_absent and (is_retired or trend.state != "slower"):
                rise = None if is_retired else trend.rise
                yield replace(trend, state="absent", is_absent=True, rise=rise)
            else:
                yield replace(trend, is_absent=is_absent)


def _missing(past: Past, job: NightlyJob) -> Iterator[MissingTarget]:
    if not job.last.complete:
        return  # the night is broken, and has not shown that anything is gone
    last_seen = {target: night for night in job.nights for target in night.targets}
    for target, night in last_seen.items():
        if night is not job.last and not past.is_retired(night, target):
            ran = [n for n in job.nights if target in n.targets and target not in n.stopped]
            outcomes = (ran[-1] if ran else night).outcomes[target]
            failing = list(outcomes.values()).count("failed")
            yield MissingTarget(target, night.name, night.started, failing)


def _unrun(past: Past, job: NightlyJob, target: str) -> Iterator[tuple[str, Change]]:
    """The changes for cases that are no longer run.

    Each is news for a night, or until it is retired if it failed.
    """
    tonight = job.last
    if not tonight.complete or target in tonight.stopped:
        return
    earlier = [n for n in job.nights[:-1] if target in n.targets and target not in n.stopped]
    seen = set(tonight.outcomes[target])
    for night in reversed(earlier):
        if past.is_retired(night, target):
            return
        for name in sorted(night.outcomes[target].keys() - seen):
            seen.add(name)
            case = CaseRecord(id=name, target=target, outcome=night.outcomes[target][name])
            if case.outcome == "failed" and not past.is_retired(night, name):
                yield "unrun", Change(case, night.started, night=night.name)
            elif night is earlier[-1]:
                yield "missing", Change(case)


def _alike(nights: Sequence[Night], target: str) -> list[Night]:
    """The nights on this backend, and on this kind of machine unless tonight is its first."""
    place = Series.of("", nights[-1].targets[target])
    places = {n: Series.of("", n.targets[target]) for n in nights if target in n.targets}
    same = [night for night, own in places.items() if own == place]
    if len(same) > 1:
        return same
    return [night for night, own in places.items() if own._replace(machine=place.machine) == place]


def _changes(
    past: Past, alike: Sequence[Night], target: str, cases: Sequence[CaseRecord]
) -> Iterator[tuple[str, Change]]:
    tonight = alike[-1]
    # A night on which the target was down says nothing about its cases.
    earlier = [night for night in reversed(alike[:-1]) if target not in night.stopped]
    for case in cases:
        now = case.outcome
        if now == "error" and target in tonight.stopped:
            continue
        seen = ((n, o) for n in earlier if (o := n.outcomes[target].get(case.id)))
        if now in ("passed", "known"):
            kind = change_of(next(seen, (None, None))[1], now)
            if kind and kind != "gained":  # or every new case would be news
                yield kind, Change(case)
            continue
        # A bad outcome is held against the last pass, whatever other bad nights lie between.
        first, passed = _began(seen, now, tonight)
        since = None if first is tonight else first.started
        before: Outcome | None = "passed" if passed else None
        if now != "unsupported" and since:
            before = now
        elif now == "unsupported" and passed:
            acceptance = past.accepted.get(Series.of(case.id, tonight.targets[target]))
            before = now if acceptance and acceptance.night > passed.name else before
        if kind := change_of(before, now):
            yield kind, Change(case, since, passed.differences(first, target) if passed else ())


def _began(
    seen: Iterator[tuple[Night, Outcome]], now: Outcome, tonight: Night
) -> tuple[Night, Night | None]:
    """The first night with tonight's outcome since the case last passed, and that last pass."""
    first = tonight
    for night, outcome in seen:
        if outcome in ("passed", "known"):
            return first, night if outcome == "passed" else None
        if outcome == now:
            first = night
    return first, None


def _slow_nights(past: Past, own: Sequence[Trend], target: str) -> set[tuple[str, Night]]:
    """The suites and nights over which a standing slowdown has lasted."""
    return {
        (suite_of(trend.case.id), night)
        for trend in own
        if trend.fell and trend.state == "slower" and trend.target.name == target
        for night in past.nights[trend.fell.night :]
    }


def _recent(
    nights: Sequence[Night], target: str, slow: set[tuple[str, Night]]
) -> dict[tuple[str, str], list[str]]:
    seen: dict[str, list[set[str]]] = collections.defaultdict(lambda: [set() for _ in nights])
    for index, night in enumerate(nights):
        for name, outcome in night.outcomes[target].items():
            seen[suite_of(name)][index].add(outcome)
    for suite, night in slow:
        if night in nights:
            seen[suite][nights.index(night)].add("slower")
    return {
        (suite, target): [next((o for o in _WORST_FIRST if o in own), "none") for own in outcomes]
        for suite, outcomes in seen.items()
    }
