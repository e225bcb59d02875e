"""Known failures that a run no longer meets, or that are about other releases than the run's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from truestep.results.storage.known import KnownFailure
from truestep.results.storage.records import LiveCase
from truestep.runs.running.run import Run
from truestep.target import Backend


class _Cases:
    """The cases of one configuration."""

    def __init__(self, records: Sequence[LiveCase]) -> None:
        self._records = records
        self._ids = "\n".join(record.id for record in records).lower()

    def covered_by(self, entry: KnownFailure) -> list[LiveCase]:
        if not entry.may_cover(self._ids):
            return []
        return [record for record in self._records if entry.covers(record.id)]

    def has_exceptions(self, entry: KnownFailure) -> bool:
        return any(entry.takes_out(record.id) for record in self._records)


def stale_known_failures(
    run: Run, records: Sequence[LiveCase], backends: Mapping[str, Backend], all_suites: bool
) -> Iterator[str]:
    """A line for each entry that now passes or matches nothing.

    A plugin's patterns are broad, and a few cases may all lack the fault's trigger. So its
    entries are reported only when all suites ran, and none of them found that fault.
    """
    hit = {origin for record in records for origin in record.known_hit}
    found = {entry.fault for entry in run.known if entry.origin in hit}
    users = {entry.origin for entry in run.users_known}
    grouped: dict[tuple[str, str], list[LiveCase]] = {}
    for record in records:
        grouped.setdefault((record.target, record.config), []).append(record)
    configs = {key: _Cases(own) for key, own in grouped.items()}
    # On a single rank, a plugin's fault may only lack the others.
    lone = {
        (scope.selection.name, scope.config.name)
        for scope in run.scopes
        if scope.ranks == 1 and (scope.config.replicated or scope.config.distributed)
    }
    for entry in run.known:
        is_users = entry.origin in users
        if entry.origin in hit or (not is_users and (entry.fault in found or not all_suites)):
            continue
        applying = [
            cases
            for (target, config), cases in configs.items()
            if entry.is_for(target, config) and _fits(run, entry, target, backends)
            if entry.holds_for(backends[target].versions)
            if is_users or (target, config) not in lone
        ]
        covered = [record for cases in applying for record in cases.covered_by(entry)]
        if passed := [record.id for record in covered if record.outcome == "passed"]:
            yield f"a known failure now passes ({entry.origin}): {passed[0]}"
        elif not covered and (is_users or _should_match(run, entry, applying)):
            yield f"a known failure matches no case of this run ({entry.origin})"


def for_other_releases(
    run: Run, records: Sequence[LiveCase], backends: Mapping[str, Backend]
) -> Iterator[str]:
    """A line for each fault that a red case may have met in a release that its entry lacks."""
    red = [record for record in records if record.outcome in ("failed", "error")]
    lines: dict[str, str] = {}
    for entry in run.known if red else ():
        for record in red:
            is_alike = record.stage in entry.stages or (
                record.outcome == "error" and entry.expects_exception(_raised(record))
            )
            if (
                is_alike
                and entry.is_for(record.target, record.config)
                and _fits(run, entry, record.target, backends)
                and entry.covers(record.id)
                and not entry.holds_for(backends[record.target].versions)
            ):
                ranges = " and ".join(entry.releases)
                lines.setdefault(
                    entry.fault,
                    f"{record.id} may have met a fault that is known only for {ranges} "
                    f"({entry.origin}): {entry.reason}",
                )
    yield from lines.values()


def _raised(record: LiveCase) -> str:
    return record.reason.partition(" raised ")[2]


def _fits(run: Run, entry: KnownFailure, target: str, backends: Mapping[str, Backend]) -> bool:
    options = (scope.selection.options for scope in run.scopes if scope.selection.name == target)
    return target in backends and entry.fits(backends[target].name, next(options, {}))


def _should_match(run: Run, entry: KnownFailure, configs: Sequence[_Cases]) -> bool:
    """Whether a plugin's entry should have matched a case of this run.

    It may leave out a whole configuration on purpose.
    """
    return run.settings.level == "full" and not all(own.has_exceptions(entry) for own in configs)
