"""The link `objective`: whether the loss is over the right predictions and the right targets."""

from __future__ import annotations

from truestep.engine.checks.links.record import Script
from truestep.engine.checks.meaning.influence import judge_influence
from truestep.engine.checks.meaning.targets import judge_targets
from truestep.findings import Verdict
from truestep.protocol.watched import LinkVerdict

_PARTS = (judge_targets, judge_influence)


def judge_objective(script: Script) -> LinkVerdict:
    """Join the parts. One that does not apply leaves only its notes."""
    script.require("objective")
    parts, verdict, warnings = [judge(script) for judge in _PARTS], Verdict(), Verdict()
    for part in parts:
        verdict.absorb(part.verdict)
        warnings.absorb(part.warnings)
    applying = [part for part in parts if part.applies]
    if not (judged := [part for part in applying if not part.unjudged]):
        broke, first = script.why_not("objective"), (applying or parts)[0]
        why = broke or first.unjudged or first.summary
        return LinkVerdict(verdict, unjudged=why, applies=bool(broke or applying))
    lacking = (f"the rest, since {part.unjudged}" for part in applying if part.unjudged)
    gaps = (*(gap for part in judged for gap in part.gaps), *lacking)
    return LinkVerdict(verdict, warnings, "; ".join(part.summary for part in judged), gaps=gaps)
