"""The verdict on a watched script: every link, each judged whatever became of the others."""

from __future__ import annotations

import traceback
from typing import Callable

import torch

from truestep.errors import Unsupported
from truestep.findings.causes import Cause
from truestep.links.backward import judge_backward
from truestep.links.combine import Combined, judge_combine
from truestep.links.kernels import judge_kernels
from truestep.links.loop import judge_loop
from truestep.links.loss import judge_loss
from truestep.links.record import Script
from truestep.links.replicas import judge_replicas
from truestep.links.resume import judge_resume
from truestep.links.same_as import judge_same_as
from truestep.links.update import judge_update
from truestep.protocol.watched import LINKS, JudgeScript, LinkVerdict, ScriptVerdict
from truestep.worker.rank import Rank


def judge_script(this: Rank, request: JudgeScript) -> ScriptVerdict:
    torch.set_num_threads(this.threads)
    return verdict_on(request)


def verdict_on(request: JudgeScript) -> ScriptVerdict:
    script = Script(request.folder)
    links = _links_of(script)
    if request.resumed:
        resumed = Script(request.resumed)
        links["resume"] = _alone(lambda: judge_resume(script, resumed))
    if request.other:
        other = Script(request.other)
        links["same-as"] = _alone(lambda: judge_same_as(script, other))
    return ScriptVerdict(links)


def _links_of(script: Script) -> dict[str, LinkVerdict]:
    links = {"kernels": _alone(lambda: judge_kernels(script))}
    wrong = next((Cause(f.cause, f.hint) for f in links["kernels"].verdict.findings), None)
    links["backward"] = _alone(lambda: judge_backward(script, wrong))
    combined = Combined(LinkVerdict())

    def combine() -> LinkVerdict:
        nonlocal combined
        combined = judge_combine(script)
        return combined.link

    links["combine"] = _alone(combine)
    links["loss"] = _alone(lambda: judge_loss(script, combined.mixes, combined.link.verdict))
    if links["combine"].unjudged:
        links["loss"] = links["combine"]
    links["update"] = _alone(lambda: judge_update(script, wrong))
    links["replicas"] = _alone(lambda: judge_replicas(script, combined.groups))
    links["loop"] = _alone(lambda: judge_loop(script, combined.mixes))
    return {name: links[name] for name in LINKS}


def _alone(judge: Callable[[], LinkVerdict]) -> LinkVerdict:
    try:
        return judge()
    except Unsupported as reason:
        return LinkVerdict(unjudged=str(reason))
    except Exception as error:
        traceback.print_exc()
        return LinkVerdict(unjudged=f"its judge broke, which is a fault of truestep: {error!r}")
