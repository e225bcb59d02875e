"""The link `loop`: what is odd from one step to the next. It may all be meant, so it only warns."""

from __future__ import annotations

import itertools
import math
from typing import Collection, Sequence

import torch

from truestep.engine.checks.links.combine import Mix
from truestep.engine.checks.links.record import Script, some
from truestep.engine.views import RankRecord, StepView
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.phrases import count
from truestep.protocol.guarded import EpochStart
from truestep.protocol.observed import Backward, Opening, OptimizerCall
from truestep.protocol.order import FetchedBatch
from truestep.protocol.watched import LinkVerdict

_UNLIKELY = math.log(10_000)
"""Equal shuffles count when chance would give them less often than once in so many runs."""


def judge_loop(script: Script, mixes: Sequence[Mix]) -> LinkVerdict:
    script.require("loop")
    verdict, warnings = Verdict(), Verdict()
    applied = max(
        _judge_rank(script, verdict, warnings, own, mixes) for own in script.one_of_each_stage()
    )
    if not applied:
        raise Unsupported("every step was skipped")
    verdict.judged = applied
    return LinkVerdict(
        verdict, warnings, f"modes, batches and weights over {count(applied, 'step')}"
    )


def _judge_rank(
    script: Script, verdict: Verdict, warnings: Verdict, rank: RankRecord, mixes: Sequence[Mix]
) -> int:
    """Return how many steps the rank has applied."""
    applied = [view for view in rank.views if not view.step.is_skipped]
    for number in dict.fromkeys(view.step.optimizer for view in applied):
        own = [view for view in applied if view.step.optimizer == number]
        trained = list(itertools.dropwhile(_is_before_training, own)) or own
        if trained[0] is not own[0] and _has_counted_for_nothing(trained[0]):
            where = ("loop", own[0].step.number, own[0].step.kind)
            script.add(warnings, Finding.of("steps_too_soon", where), own[0].step.line)
        earlier = rank.earlier.views if rank.earlier else ()
        _judge_weights(script, verdict, warnings, trained, earlier)
        mine = [m for m in mixes if m.view.rank == rank.number and m.view.step.optimizer == number]
        passes = [(mix.view, own) for mix in mine for own in mix.passes[rank.number]]
        _judge_modes(script, warnings, passes)
        _judge_batches(script, verdict, warnings, passes)
    _judge_epochs(script, verdict, warnings, rank)
    records: list[OptimizerCall | Opening] = [
        *(w.step for w in rank.views),
        *(own for own, _ in rank.openings.values()),
    ]
    for line in dict.fromkeys(line for own in records for line in own.noisy_evaluations):
        step = next((w.step.number for w in rank.views if line in w.step.noisy_evaluations), 0)
        where = ("loop", step or rank.views[-1].step.number, "a call without gradients")
        script.add(warnings, Finding.of("noisy_evaluation", where), line, cause("eval_not_called"))
    for kind in rank.process.idle_optimizers:
        verdict.note(f"an optimizer of the class {kind} never stepped")
    return len(applied)


def _is_before_training(view: StepView) -> bool:
    """Whether a step precedes every gradient. A stack takes one to make the optimizer's state."""
    return not (view.step.last_pass or any(_has_gradient(view, n) for n in view.step.held))


def _has_counted_for_nothing(view: StepView) -> bool:
    """Whether the optimizer's state holds a step count and nothing else.

    It does not if a checkpoint has since replaced that state, or the stack has reset the count.
    """
    return {key.split("/")[0] for key, own in view.state_before.items() if own.any()} == {"step"}


def _judge_weights(
    script: Script,
    verdict: Verdict,
    warnings: Verdict,
    recent: Sequence[StepView],
    earlier: Sequence[StepView],
) -> None:
    """`earlier` are the steps of an earlier look, which show the weights that used to train."""
    optimizer = recent[0].step.optimizer
    views = [*(w for w in earlier if w.step.optimizer == optimizer and w.passes), *recent]
    first, last = views[0], views[-1]
    routes = any(backward.routes or backward.draws for w in views for backward in w.passes)
    never = []
    for name in (name for view in views[:1] for name in view.step.held):
        own = [view for view in views if name in view.step.held]
        has = [any(name in b.types for b in w.passes) or _has_gradient(w, name) for w in own]
        is_dropped = name not in last.step.held
        is_frozen = first.step.held[name].is_trainable > own[-1].step.held[name].is_trainable
        how, at = "", own[-1]
        if not any(has):
            never += [script.shown(name)] * first.step.held[name].is_trainable
        elif is_dropped:
            how = "is taken out of the optimizer"
        elif not has[-1] and (is_frozen or not (routes and _may_be_passed_over(name))):
            at = own[len(has) - has[::-1].index(True)]
            how = "is frozen" if is_frozen else "no longer gets a gradient"
        elif _is_put_back([view for view in recent if name in view.before], name):
            if len(last.before[name]) > 1:
                how = "is put back after each update"
            else:  # as CLIP's logit scale is
                verdict.note(f"the script holds {script.shown(name)} at a bound")
        if how:
            at = at if at in recent else recent[0]
            where = ("loop", at.step.number, script.shown(name))
            why = cause("trained_set_changes") if is_dropped or is_frozen else None
            script.add(warnings, Finding.of("stops_training", where, how=how), at.step.line, why)
    if never:
        verdict.note(f"no gradient reached {some(never)}")
    resting = [
        script.shown(name)
        for name in last.step.held
        if all(w.hyperparameters(name).get("lr") == 0 for w in recent if name in w.step.held)
    ]
    if resting:
        verdict.note(f"the rate is zero for {some(resting)}")


def _has_gradient(view: StepView, name: str) -> bool:
    return view.step.held[name].squares > 0


def _may_be_passed_over(name: str) -> bool:
    """Whether a weight's module is one of a list, as an expert or a dropped layer is."""
    words = name.replace(":", ".").split(".")
    return any(word.isdigit() or "expert" in word for word in words)


def _is_put_back(views: Sequence[StepView], name: str) -> bool:
    return len(views) > 1 and all(
        not torch.equal(view.before[name], view.after[name])
        and torch.equal(view.before[name], later.before[name])
        for view, later in zip(views, views[1:])
    )


def _judge_modes(
    script: Script, warnings: Verdict, passes: Sequence[tuple[StepView, Backward]]
) -> None:
    for view, backward in passes:
        for forward in backward.forwards:
            if (name := forward.left_in_evaluation) in view.step.held:
                where = ("loop", view.step.number, script.shown(name))
                finding = Finding.of("left_in_evaluation", where)
                script.add(warnings, finding, forward.line, cause("train_not_called"))


def _judge_batches(
    script: Script, verdict: Verdict, warnings: Verdict, passes: Sequence[tuple[StepView, Backward]]
) -> None:
    seen: dict[object, tuple[StepView, Backward]] = {}
    for view, backward in passes:
        batch = backward.site, tuple(forward.identity for forward in backward.forwards)
        if backward.forwards and batch in seen:
            then, first = seen[batch]
            # Without a loader nothing tells where an epoch ends, and a short one is common.
            is_soon = backward.epochs > 0 or view is then or view.previous is then
            if backward.forwards[0].is_kept_whole:
                verdict.note("it trains on one tensor again and again, as on a whole data set")
            elif backward.epochs == first.epochs and is_soon:
                where = ("loop", view.step.number, "the batch")
                finding = Finding.of("batch_repeats", where, earlier=then.step.number)
                script.add(warnings, finding, backward.forwards[0].line)
        seen[batch] = view, backward


def _judge_epochs(script: Script, verdict: Verdict, warnings: Verdict, rank: RankRecord) -> None:
    """Warn of a loader that means to shuffle, and gives one order in every epoch."""
    sources: dict[int, dict[int, dict[FetchedBatch, int]]] = {}
    passes = rank.passes.values()
    seen = (EpochStart(b.headway.drawn, rank.step_of(b)) for b in passes if b.headway.drawn)
    for own in (*rank.counts.epoch_starts, *seen):
        epoch = sources.setdefault(own.batch.source, {}).setdefault(own.batch.epoch, {})
        epoch[own.batch] = own.step
    line = next((own.forwards[0].line if own.forwards else own.line for own in passes), "")
    for source in sources.values():
        # An evaluation's loader may be the last before one pass, but not before two.
        epochs = [own for own in source.values() if len(own) > 1]
        if not (odds := _odds_of_one_order(epochs)):
            continue
        (drawn, first), (_, again) = (next(iter(own.items())) for own in epochs[:2])
        if not drawn.is_shuffled:
            verdict.note("each epoch has its rows in the same order")
        elif odds > _UNLIKELY:
            where = ("loop", again, "the order of the rows")
            finding = Finding.of("order_repeats", where, earlier=first)
            script.add(warnings, finding, line, cause("shuffle_not_renewed"))


def _odds_of_one_order(epochs: Sequence[Collection[FetchedBatch]]) -> float:
    """The logarithm of the least odds against fair shuffles agreeing so; 0 if any two differ."""
    odds = 0.0
    for earlier, later in zip(epochs, epochs[1:]):
        digests = {own.place: own.digest for own in earlier}
        shared = [own for own in later if own.place in digests]
        if any(own.digest != digests[own.place] for own in shared):
            return 0.0
        odds += math.lgamma(1 + sum(own.rows for own in shared))
    return odds
