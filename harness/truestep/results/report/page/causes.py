"""A page's failures and errors by their cause, so that an odd one has a row of its own."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from truestep.results.report import grouping, summary, words
from truestep.results.report.changes import BAD_CHANGES
from truestep.results.report.digest import Digest
from truestep.results.report.page import anchors
from truestep.results.storage.records import CaseRecord

_LEAST_FOLDED = 3


@dataclass(frozen=True)
class CauseRow:
    name: str
    """The cause's name in links."""
    cases: Sequence[CaseRecord]
    """The cause's cases, with those that are new tonight first."""
    new: int
    """How many of the cases broke tonight."""

    @property
    def title(self) -> str:
        """The commonest wording of the cause: a factor or a tensor may differ from case to case."""
        return collections.Counter(map(grouping.title_of, self.cases)).most_common(1)[0][0]

    @functools.cached_property
    def firsts(self) -> dict[str, CaseRecord]:
        """The first case with each message."""
        return {case.reason: case for case in reversed(self.cases)}


class Folded(NamedTuple):
    item: summary.Item
    others: int = 0
    """How many more cases the item stands for."""
    cause: str = ""


def causes(digest: Digest) -> list[CauseRow]:
    """A row for each cause: failures before errors, new before old, and rare before common."""
    broke = {change.case.id for change in digest.changes.get("broke", ())}
    stopped = digest.run.stopped_targets()
    found: dict[str, list[CaseRecord]] = collections.defaultdict(list)
    for case in sorted(digest.run.cases, key=lambda c: (c.id not in broke, words.natural(c.id))):
        # Of the cases that a failed preflight stops, only the one that says why can be rerun.
        if case.outcome in ("failed", "error") and (case.rerun or case.target not in stopped):
            found[_name(case)].append(case)
    made = [CauseRow(name, own, sum(c.id in broke for c in own)) for name, own in found.items()]
    return sorted(made, key=lambda c: (c.cases[0].outcome == "error", not c.new, len(c.cases)))


def _name(case: CaseRecord) -> str:
    return anchors.mark(case.target, case.outcome, *grouping.cause_of(case))


def in_turns(found: Sequence[CauseRow]) -> list[CaseRecord]:
    """The first case of every cause, then each one's second. Only the earliest get details."""
    turns = [(turn, case) for cause in found for turn, case in enumerate(cause.cases)]
    return [case for _, case in sorted(turns, key=lambda entry: entry[0])]


def folded(group: summary.SummaryGroup, found: Sequence[CauseRow]) -> list[Folded]:
    """A group of changes, with one item for the cases that have the same cause and past."""
    if group.kind not in BAD_CHANGES:
        return [Folded(item) for item in group.items]
    names = {case.id: cause.name for cause in found for case in cause.cases}
    alike: dict[tuple[str, str], list[summary.Item]] = collections.defaultdict(list)
    for item in group.items:
        alike[names.get(item.case, ""), item.past].append(item)
    rows: list[Folded] = []
    for (name, _), items in sorted(alike.items(), key=lambda entry: len(entry[1])):
        is_folded = name and len(items) >= _LEAST_FOLDED
        rows += [Folded(items[0], len(items) - 1, name)] if is_folded else map(Folded, items)
    return rows
