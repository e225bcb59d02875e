"""Whether each prediction sees only what its targets, masks and positions allow."""

from __future__ import annotations

from truestep.engine.checks.links.record import Script
from truestep.findings import Verdict
from truestep.findings.phrases import count
from truestep.protocol.influence import WORDS
from truestep.protocol.watched import LinkVerdict


def judge_influence(script: Script) -> LinkVerdict:
    verdict, warnings = Verdict(), Verdict()
    asked: set[str] = set()
    for rank in script.ranks.values():
        if (found := rank.influence) is None:
            continue
        if found.obstacle:
            verdict.note(f"what the model's predictions see was not probed, since {found.obstacle}")
        asked.update(found.asked)
        verdict.sights = verdict.sights or found.sights
        verdict.judged += found.predictions
        for leak in found.leaks:
            if leak.excuse:
                verdict.note(leak.note)
                continue
            own, finding = verdict if leak.is_failure else warnings, leak.finding(found.model)
            if all(finding.kind != other.kind for other in own.findings):
                own.findings.append(script.placed(finding, found.line, rank.number))
    if not asked:
        return LinkVerdict(verdict, unjudged="no model is seen to look up tokens", applies=False)
    words = ", ".join(text for name, text in WORDS.items() if name in asked)
    summary = f"{count(verdict.judged, 'prediction')} probed with {words}"
    return LinkVerdict(verdict, warnings, summary)
