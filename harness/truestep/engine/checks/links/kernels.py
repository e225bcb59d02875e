"""The link `kernels`: each operator's result against float64, on its own inputs."""

from __future__ import annotations

import dataclasses

from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.checks.kernels.script import repeat_script
from truestep.engine.checks.links.record import Script, count
from truestep.errors import Unsupported
from truestep.findings import Verdict
from truestep.protocol.watched import LinkVerdict


def judge_kernels(script: Script) -> LinkVerdict:
    verdict, scripts = Verdict(), []
    for rank in script.ranks.values():
        stems = [file.with_suffix("") for file in rank.folder.glob("calls*.json")]
        for stem in sorted(stems, key=lambda stem: int(stem.name.partition("_")[2])):
            own = judge_calls([stem], int(stem.name[len("calls") :].partition("_")[0]))
            found, own.findings = own.findings, []
            verdict.absorb(own)
            for finding in found:
                if all(finding.tensor != other.tensor for other in verdict.findings):
                    data = rank.folder.parent / f"{finding.tensor}.{rank.process.pid}.pt"
                    scripts.append(repeat_script([stem], finding, data))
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
