"""The link `kernels`: each operator's result against float64, on its own inputs."""

from __future__ import annotations

import dataclasses

from truestep.capture.tape.samples import FIRST, SECOND, StoredCalls
from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.checks.kernels.script import repeat_script
from truestep.engine.checks.links.record import Script
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.phrases import count
from truestep.protocol.watched import LinkVerdict


def judge_kernels(script: Script) -> LinkVerdict:
    verdict, scripts = Verdict(), []
    for rank in script.ranks.values():
        for step, name, fetch in rank.logs:
            own = judge_calls({name: (log := fetch())}, step)
            verdict.absorb(dataclasses.replace(own, findings=[]))
            for finding in own.findings:
                if all(finding.tensor != other.tensor for other in verdict.findings):
                    if finding.call:  # quantisation takes several calls
                        file = f"{finding.tensor}.{rank.process.pid}.pt"
                        text, data = repeat_script(log, finding, file)
                        script.keep(file, data)
                        scripts.append(text)
                    place = dataclasses.replace(finding, module="")
                    why = None
                    if finding.call and _does_not_repeat(log, finding):
                        why = cause("does_not_repeat", device=rank.process.device)
                    script.add(verdict, place, cause=why, rank=rank.number)
    if not verdict.judged:
        raise Unsupported(script.why_not("kernels") or "no operator's call was recorded")
    reasons: dict[str, list[str]] = {}
    for name, reason in verdict.operators_not_judged.items():
        reasons.setdefault(reason, []).append(name)
    for reason, names in reasons.items():
        verdict.note(f"not judged, since {reason}: {', '.join(sorted(names))}")
    summary = f"{count(verdict.judged, 'call')} of {count(len(verdict.operators), 'operator')}"
    return LinkVerdict(verdict, summary=summary, scripts=tuple(scripts))


def _does_not_repeat(log: StoredCalls, finding: Finding) -> bool:
    """Whether a wrong call was made twice, and was right the other time."""
    number, calls = int(finding.call.rpartition("#")[2]), log.samples.calls
    if [call.again for call in calls[number : number + 2]] == [FIRST, SECOND]:
        second = judge_calls({"": log.only([number + 1])}, finding.step)
        return bool(second.judged) and not second.findings
    return calls[number].again == SECOND and calls[number - 1].again == FIRST
