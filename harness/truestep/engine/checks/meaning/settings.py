"""The link `settings`: whether each setting of a script takes effect, at its right pace."""

from __future__ import annotations

import collections
import math
from typing import Sequence

from truestep.engine.checks.links.record import Script, some
from truestep.engine.checks.meaning.overview import overview
from truestep.engine.checks.meaning.schedules import judge_schedules
from truestep.engine.views import StepView
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.phrases import count, listed
from truestep.protocol.observed import Edit
from truestep.protocol.watched import LinkVerdict

_ONLY_MEASURES = 1e3
"""With a threshold this high, a script may only be asking for the norm."""
_EMPTY, _OTHERS = "is given no weights", "is given only weights that have no gradient"
_EARLY, _LATE = "comes before the backward pass", "comes after the optimizer's step"


def judge_settings(script: Script) -> LinkVerdict:
    if not script.steps:
        raise Unsupported(script.why_not("settings") or "no optimizer took a step")
    verdict, warnings = Verdict(), Verdict()
    views = next(iter(script.ranks.values())).views
    clips = _judge_clips(script, verdict, warnings)
    groups = _judge_options(script, verdict, warnings, views)
    schedules = judge_schedules(script, verdict, warnings, views)
    for rank in script.ranks.values():
        for rows in rank.views[-1].step.setup.new_rows:
            where = ("settings", 0, script.shown(rows.weight))
            finding = Finding.of("new_rows_frozen", where, first=rows.first, last=rows.end - 1)
            script.add(warnings, finding, rows.line, cause("embedding_not_trained"))
    counts = {"parameter group": groups, "schedule": schedules.count, "clipping": clips}
    verdict.judged = sum(counts.values())
    parts = (count(n, what) for what, n in counts.items() if n)
    training = overview(script, schedules.lines, schedules.curves)
    return LinkVerdict(verdict, warnings, listed(list(parts)), trains=(training,))


def _judge_options(
    script: Script, verdict: Verdict, warnings: Verdict, views: Sequence[StepView]
) -> int:
    """Return the number of groups."""
    lasts = {frozenset(view.step.held): view.step for view in views}.values()
    for step in lasts:
        for stray in step.setup.strays:
            if not stray.meant:
                verdict.note(f"{step.kind} does not read {stray.name}")
                continue
            where = ("settings", 0, f"{stray.name} of {step.kind}")
            finding = Finding.of("option_unread", where, **vars(stray))
            script.add(warnings, finding, step.line)
        used = {held.group for held in step.held.values()}
        rates = [step.groups[place].get("lr") for place in used]
        for place, group in enumerate(step.groups if script.size == 1 else ()):
            if group.get("lr") not in rates:
                verdict.note(f"group {place} of {step.kind} has a rate of its own, and no weights")
    return sum(len({held.group for held in step.held.values()}) or 1 for step in lasts)


def _judge_clips(script: Script, verdict: Verdict, warnings: Verdict) -> int:
    """Return the number of lines that clip. A rank may have none of what a line clips."""
    found: dict[str, list[tuple[str, StepView, list[str]]]] = collections.defaultdict(list)
    for rank in script.ranks.values():
        for line, last in _last_effects(rank.views).items():
            found[line].append(last)
    for line, ranks in found.items():
        how, view, unclipped = ranks[0]
        if not all(each for each, _, _ in ranks) or not unclipped:
            continue
        if view.step.is_stacks:  # whose gradients are not in `.grad`
            if not view.step.clip:
                verdict.note(f"the clipping at {line} does nothing, and the stack does not clip")
            continue
        with_gradients = sum(held.squares > 0 for held in view.step.held.values())
        is_sure = how != _OTHERS and len(unclipped) == with_gradients
        where = ("settings", view.step.number, f"the clipping at {line}")
        left = some([script.shown(name) for name in unclipped])
        finding = Finding.of("clips_nothing", where, how=how, unclipped=left)
        why = cause("generator_spent") if how == _EMPTY else None
        script.add(verdict if is_sure else warnings, finding, "", why)
    return len(found)


def _last_effects(views: Sequence[StepView]) -> dict[str, tuple[str, StepView, list[str]]]:
    """For each line, why its last clipping did nothing, for which step, and what went unclipped."""
    by_step: dict[StepView, list[tuple[Edit, str]]] = collections.defaultdict(list)
    for place, view in enumerate(views):
        for clip in view.step.edits:
            if clip.kind.startswith("clip_") and math.fabs(clip.threshold) < _ONLY_MEASURES:
                takers = (w for w in views[place:] if not w.step.held.keys().isdisjoint(clip.names))
                taker = next(takers, None)
                # Otherwise the step that it is for was not watched.
                if taker or not any(name in w.step.held for w in views for name in clip.names):
                    by_step[taker or view].append((clip, _why_idle(clip, taker)))
    lasts = {}
    for view, clips in sorted(by_step.items(), key=lambda item: item[0].step.number):
        clipped = {name for clip, how in clips if not how for name in clip.names}
        left = [n for n, held in view.step.held.items() if held.squares > 0 and n not in clipped]
        works = {clip.line for clip, how in clips if not how}
        lasts.update({c.line: ("" if c.line in works else how, view, left) for c, how in clips})
    return lasts


def _why_idle(clip: Edit, taker: StepView | None) -> str:
    if clip.is_in_backward:
        return ""
    if not clip.given:
        return _EMPTY
    if taker and taker.passes and clip.after < taker.passes[0].number:
        return _LATE if clip.found_gradients and not _is_cleared_before(clip, taker) else _EARLY
    return "" if clip.found_gradients else _OTHERS


def _is_cleared_before(clip: Edit, view: StepView) -> bool:
    edits = view.step.edits
    return clip in edits and any(edit.kind == "clear" for edit in edits[: edits.index(clip)])
