"""The verdict on a watched script: every link, each judged whatever became of the others."""

from __future__ import annotations

import dataclasses
import functools
import traceback
from typing import Callable, Sequence

from truestep.engine.checks.links.backward import judge_backward
from truestep.engine.checks.links.combine import Combined, judge_combine
from truestep.engine.checks.links.kernels import judge_kernels
from truestep.engine.checks.links.loop import judge_loop
from truestep.engine.checks.links.loss import judge_loss
from truestep.engine.checks.links.record import Script
from truestep.engine.checks.links.replicas import judge_replicas
from truestep.engine.checks.links.resume import judge_resume
from truestep.engine.checks.links.same_as import judge_same_as
from truestep.engine.checks.links.update import judge_update
from truestep.engine.checks.meaning.counts import judge_counts
from truestep.engine.checks.meaning.influence import judge_influence
from truestep.engine.checks.meaning.objective import judge_objective
from truestep.engine.checks.meaning.saved import judge_saved
from truestep.engine.checks.meaning.settings import judge_settings
from truestep.engine.checks.variables import with_variables
from truestep.errors import Unsupported
from truestep.findings import Verdict
from truestep.findings.causes import Cause
from truestep.protocol.guarded import LAST, SAVES
from truestep.protocol.watched import LINKS, LinkVerdict, ScriptVerdict

_RACED = "several processes change the same weights in shared memory, at any moment"
_NOTHING = "it had nothing to compare that stands out from rounding"


def verdict_on(
    jobs: Sequence[Script], resumed: Sequence[Script] = (), other: Sequence[Script] = ()
) -> ScriptVerdict:
    """Judge a command's jobs, and compare them with those of a resume or of another command."""
    each = [_links_of(job) for job in jobs]
    sharing = [(job, own) for job, own in zip(jobs, each) if _shares_its_weights(job)]
    took_turns = all(view.step.had_its_turn for job, _ in sharing for view in job.views())
    for _, own in sharing if len(sharing) > 1 and not took_turns else ():
        own.update(dict.fromkeys(("kernels", "backward", "update"), LinkVerdict(unjudged=_RACED)))
    names = [next((rank.process.title for rank in job.ranks.values()), "") for job in jobs]
    links = {name: _of_all_jobs(names, [own[name] for own in each]) for name in LINKS}
    first = _main_job(jobs)
    for name, theirs, judge in (
        ("resume", resumed, judge_resume),
        ("same-as", other, judge_same_as),
    ):
        if theirs:
            second = _main_job(theirs)
            links[name] = _alone(functools.partial(judge, first, second), name, first, second)
            if name == "resume" and links[name].unjudged and second.steps:
                # It may be unlike the first since its optimizers have lost hold of the weights.
                update = _alone(functools.partial(judge_update, second, None), "update", second)
                if update.verdict.findings:
                    links[name] = with_variables(update, second.ranks.values())
            links[name] = with_variables(links[name], first.ranks.values())
    return ScriptVerdict(links)


def verdict_on_look(script: Script, kind: str) -> dict[str, LinkVerdict]:
    """Judge a look at a guarded job by the links that it holds enough for."""
    links: dict[str, LinkVerdict] = {}
    if kind == SAVES:
        links["saved"] = _alone(functools.partial(judge_saved, script), "saved", script)
    elif kind == LAST:
        if any(rank.passes for rank in script.ranks.values()):
            links["backward"] = _alone(lambda: judge_backward(script, None), "backward", script)
        links["objective"] = judge_influence(script)
    elif len(script.ranks) < script.size or not script.steps:
        own = _links_of(script) if script.ranks else {}
        links.update((name, own[name]) for name in own.keys() & {"kernels", "backward"})
    else:
        links = _links_of(script)
    if _shares_its_weights(script):
        links.update(dict.fromkeys(("kernels", "backward", "update"), LinkVerdict(unjudged=_RACED)))
    for name, counted in judge_counts(script, kind == LAST).items() if kind != SAVES else ():
        link = links.setdefault(name, LinkVerdict(applies=False))
        link.verdict.absorb(counted.verdict)
        link.warnings.absorb(counted.warnings)
    return links


def _main_job(jobs: Sequence[Script]) -> Script:
    """The job that a comparison is about: the last of those with the most steps."""
    return max(reversed(jobs), key=lambda job: job.steps)


def _shares_its_weights(script: Script) -> bool:
    return any(held.is_shared for view in script.views() for held in view.step.held.values())


def _links_of(script: Script) -> dict[str, LinkVerdict]:
    links: dict[str, LinkVerdict] = {}

    def judge(name: str, function: Callable[..., LinkVerdict], *more: object) -> None:
        links[name] = _alone(functools.partial(function, script, *more), name, script)

    judge("kernels", judge_kernels)
    wrong = next((Cause(f.cause, f.hint) for f in links["kernels"].verdict.findings), None)
    judge("backward", judge_backward, wrong)
    judge("objective", judge_objective)
    combined = Combined(LinkVerdict())

    def combine(script: Script) -> LinkVerdict:
        nonlocal combined
        combined = judge_combine(script)
        return combined.link

    judge("combine", combine)
    judge("loss", judge_loss, combined.mixes, combined.link.verdict)
    if links["combine"].unjudged and not combined.mixes:
        links["loss"] = links["combine"]
    judge("update", judge_update, wrong)
    judge("settings", judge_settings)
    judge("replicas", judge_replicas, combined.groups)
    judge("loop", judge_loop, combined.mixes)
    judge("saved", judge_saved)
    # Last of all, since `loss` may add a finding to `combine`.
    return {name: with_variables(link, script.ranks.values()) for name, link in links.items()}


def _alone(judge: Callable[[], LinkVerdict], name: str, *scripts: Script) -> LinkVerdict:
    """Judge one link by itself.

    No link is called whole if its record is not, nor sound if it has compared nothing.
    """
    try:
        link = judge()
    except Unsupported as reason:
        return LinkVerdict(unjudged=str(reason) or _NOTHING)
    except Exception as error:
        traceback.print_exc()
        return LinkVerdict(unjudged=f"its judge broke, which is a fault of truestep: {error!r}")
    lost = [why for script in scripts if (why := script.why_not(name))]
    if link.unjudged:
        return link
    if not (link.verdict.judged or link.verdict.findings):
        return dataclasses.replace(link, unjudged=next(iter(lost), _NOTHING))
    gaps = (f"the rest, since {why}" for why in lost if not any(why in gap for gap in link.gaps))
    return dataclasses.replace(link, gaps=(*link.gaps, *gaps))


def _of_all_jobs(commands: Sequence[str], links: Sequence[LinkVerdict]) -> LinkVerdict:
    """One link of a command that runs several jobs, in which each finding names its own."""
    own = [(command, link) for command, link in zip(commands, links) if link.applies]
    judged = [link for _, link in own if not link.unjudged]
    if len(links) == 1 or not own:
        return links[0]
    verdict, warnings, gaps = Verdict(), Verdict(), []
    for command, link in own:
        for whole, part in ((verdict, link.verdict), (warnings, link.warnings)):
            lines = ((f, f"{f.line or 'a step'} of `{command}`") for f in part.findings)
            findings = [dataclasses.replace(finding, line=line) for finding, line in lines]
            whole.absorb(dataclasses.replace(part, findings=findings))
        gaps += [f"`{command}`, since {link.unjudged}"] if link.unjudged else []
        gaps += [f"in `{command}`: {gap}" for gap in link.gaps]
    return LinkVerdict(
        verdict,
        warnings,
        summary="; ".join(link.summary for link in judged),
        unjudged="" if judged else own[0][1].unjudged,
        gaps=tuple(gaps),
        scripts=tuple(script for link in judged for script in link.scripts),
        trains=tuple(own for link in judged for own in link.trains),
    )
