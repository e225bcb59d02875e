"""The link `kernels`: each operator's result against float64, on its own inputs."""

from __future__ import annotations

import dataclasses

from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.checks.kernels.script import repeat_script
from truestep.engine.checks.links.record import Script
from truestep.errors import Unsupported
from truestep.findings import Verdict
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
                    script.add(verdict, place, rank=rank.number)
    if not verdict.judged:
        raise Unsupported(script.why_not("kernels") or "no operator's call was recorded")
    reasons: dict[str, list[str]] = {}
    for name, reason in verdict.operators_not_judged.items():
        reasons.setdefault(reason, []).append(name)
    for reason, names in reasons.items():
        verdict.note(f"not judged, since {reason}: {', '.join(sorted(names))}")
    summary = f"{count(verdict.judged, 'call')} of {count(len(verdict.operators), 'operator')}"
    return LinkVerdict(verdict, summary=summary, scripts=tuple(scripts))
