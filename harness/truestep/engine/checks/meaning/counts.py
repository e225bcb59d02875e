"""What only the whole of a guarded job shows: a loss that stays NaN, or a rate that is gone."""

from __future__ import annotations

from truestep.engine.checks.links.record import Script
from truestep.engine.checks.meaning.schedules import EARLY
from truestep.findings import Finding
from truestep.findings.causes import cause
from truestep.findings.phrases import count
from truestep.protocol.watched import MOST_IDLE_STEPS, LinkVerdict

_LEAST_LAST_STEPS = 3
"""A job may drop a bad batch, so one that ends on fewer such steps is only stated."""
_LEAST_STEPS = 20
"""A job that is shorter is a trial, whose schedule was made for another."""


def judge_counts(script: Script, is_over: bool) -> dict[str, LinkVerdict]:
    loop, settings = LinkVerdict(), LinkVerdict()
    for rank in script.ranks.values():
        counts, steps = rank.counts, rank.process.steps
        lasted = steps + 1 - counts.not_finite_since if counts.not_finite_since else 0
        if lasted >= (_LEAST_LAST_STEPS if is_over else MOST_IDLE_STEPS):
            where = ("loop", counts.not_finite_since, "the loss")
            finding = Finding.of("stays_not_finite", where, steps=lasted)
            script.add(loop.verdict, finding, counts.line, rank=rank.number)
        elif is_over and counts.not_finite:
            times, first = count(counts.not_finite, "step"), counts.first_not_finite
            loop.verdict.note(f"the loss was not finite in {times}, first at step {first:,}")
        if not (is_over and counts.schedules and steps >= _LEAST_STEPS):
            continue
        schedule = f"the schedule {counts.schedules[0]}"
        if not counts.ticks:
            finding = Finding.of("never_stepped", ("settings", steps, schedule), steps=steps)
            script.add(settings.warnings, finding)
        elif 0 < counts.rateless_since <= EARLY * steps:
            where = ("settings", counts.rateless_since, schedule)
            how, updates = "leaves next to no rate", counts.rateless_since - 1
            finding = Finding.of(
                "schedule_ends_early", where, how=how, updates=updates, planned=steps
            )
            script.add(settings.warnings, finding, "", cause("schedule_too_short"))
    return {"loop": loop, "settings": settings}
