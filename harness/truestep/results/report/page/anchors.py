"""The names of a page's entries. They say what an entry is, so a link outlasts its night."""

from __future__ import annotations

import hashlib
from urllib.parse import quote

from truestep.results.report import words
from truestep.results.report.digest import Digest
from truestep.results.report.levels import Trend
from truestep.results.storage.history import Series
from truestep.results.storage.records import CaseRecord

# The order in which the released report numbered its failures.
_RELEASED_ORDER = ("broke", "dropped", "failing", "still")


def link(**parts: str) -> str:
    """`link(case=ID)` leads to the element with the id `case=ID`; page.js has the other kinds."""
    quoted = (f"{key}={quote(words.visible(text), safe=':@')}" for key, text in parts.items())
    return "#" + "&".join(quoted)


def mark(*parts: object) -> str:
    """A short name for what is too long to put in a link."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def of_trend(trend: Trend) -> str:
    """The name of a trend's entry, with its place: a case has a series on each kind of machine."""
    return f"{trend.case.id}@{mark(*Series.of('', trend.target))}"


def released_numbers(digest: Digest) -> dict[str, int]:
    """The case that `#failure-N` meant, for each N. Errors with one message shared a number."""
    firsts: dict[tuple[str, str], CaseRecord] = {}
    for kind in _RELEASED_ORDER:
        for case in (change.case for change in digest.changes.get(kind, ())):
            if case.outcome in ("failed", "error"):
                is_error = case.outcome == "error"
                firsts.setdefault((case.outcome, case.reason if is_error else case.id), case)
    return {case.id: number for number, case in enumerate(firsts.values())}
