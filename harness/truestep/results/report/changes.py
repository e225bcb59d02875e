"""What a change of a case's outcome means, for `truestep compare` and for a night alike."""

from __future__ import annotations

from truestep.results.storage.records import Outcome

# In the order of a report.
CHANGES = {
    "broke": "Broke",
    "dropped": "Passed before, unsupported now",
    "failing": "Failing",
    "still": "Still failing",
    "unrun": "Failed when last run, and no longer run",
    "fixed": "Fixed",
    "listed": "Passed before, a known failure now",
    "gained": "Passes now, not judged before",
    "missing": "No longer run",
}
BAD_CHANGES = ("broke", "dropped", "failing", "still")
"""The changes that fail a night, where a known failure is one that somebody has already seen."""
LOST_PASSES = ("broke", "dropped", "listed")
"""The changes that fail a comparison, which asks whether anything that passed is worse."""


def change_of(before: Outcome | None, now: Outcome | None) -> str | None:
    """A key of `CHANGES`, or None if there is no news. An outcome of None is a case not run."""
    if now is None:
        return "missing" if before else None
    if before == "passed":
        return {"passed": None, "unsupported": "dropped", "known": "listed"}.get(now, "broke")
    if now == "passed":
        return "fixed" if before in ("failed", "known", "error") else "gained"
    if now in ("failed", "error"):
        return "still" if before in ("failed", "error") else "failing"
    return None
