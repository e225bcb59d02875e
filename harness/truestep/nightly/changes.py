"""What changed on a history's last night, and since when each failure has lasted."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from truestep.nightly import trends
from truestep.report.changes import CHANGES, change_of
from truestep.report.digest import Change, Digest, suite_of
from truestep.storage.history import Night, Past, Series
from truestep.storage.records import CaseRecord, Outcome

RECENT_NIGHTS = 21
_WORST_FIRST = ("failed", "error", "passed", "known", "unsupported")


def digest(past: Past) -> Digest:
    assert past.last_run is not None
    tonight = past.nights[-1]
    changes: dict[str, list[Change]] = collections.defaultdict(list)
    drift, recent = [], {}
    for target in tonight.targets:
        ran = [n for n in past.nights[:-1] if target in n.targets and target not in n.stopped]
        if ran and tonight.targets[target].backend:
            differences = ran[-1].differences(tonight, target)
            drift += [f"{target}: {', '.join(differences)}"] if differences else []
        alike = _alike(past.nights, target)
        cases = [case for case in past.last_run.cases if case.target == target]
        for kind, change in _changes(past, alike, target, cases):
            changes[kind].append(change)
        recent.update(_recent(alike[-RECENT_NIGHTS:], target))
    return Digest(
        past.last_run,
        {kind: changes[kind] for kind in CHANGES if kind in changes},
        [line.trend() for line in trends.lines(past).values()],
        [night.started for night in past.nights],
        drift,
        recent,
        past.warnings,
    )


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
    if earlier and past.last_run and past.last_run.complete:
        last = earlier[0].outcomes[target]
        for name in sorted(last.keys() - tonight.outcomes[target].keys()):
            yield "missing", Change(CaseRecord(id=name, target=target, outcome=last[name]))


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


def _recent(nights: Sequence[Night], target: str) -> dict[tuple[str, str], list[str]]:
    seen: dict[str, list[set[str]]] = collections.defaultdict(lambda: [set() for _ in nights])
    for index, night in enumerate(nights):
        for name, outcome in night.outcomes[target].items():
            seen[suite_of(name)][index].add(outcome)
    return {
        (suite, target): [next((o for o in _WORST_FIRST if o in own), "none") for own in outcomes]
        for suite, outcomes in seen.items()
    }
