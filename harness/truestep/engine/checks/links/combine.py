"""The link `combine`: what an optimizer gets, against what the backward passes gave."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from typing import Sequence

import torch

from truestep.engine.checks.links.clipping import judge_clipping
from truestep.engine.checks.links.drops import is_as_whole_as_at_first, is_dropped_on_purpose
from truestep.engine.checks.links.record import Script, epsilon, gaps_by_reason, some
from truestep.engine.checks.links.stages import judge_stages
from truestep.engine.checks.links.sums import Fit, Sums
from truestep.engine.measure.floors import distance, norm
from truestep.engine.views import RankRecord, StepView
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause, cause_of_factor
from truestep.findings.phrases import count
from truestep.protocol.observed import Backward
from truestep.protocol.watched import LinkVerdict


@dataclass
class Mix:
    """What went into one optimizer's step, for the links that follow."""

    view: StepView
    passes: dict[int, tuple[Backward, ...]]
    """The backward passes by rank. The ranks are averaged."""
    factor: float | None = 1.0
    """The factor that the script then put on the gradients, clipping apart. None if unknown."""
    line: str = ""
    """The line at which the script changed the gradients."""
    names: tuple[str, ...] = ()


@dataclass
class Combined:
    link: LinkVerdict
    mixes: list[Mix] = field(default_factory=list)
    groups: dict[tuple[int, ...], set[str]] = field(default_factory=dict)
    """The weights by the ranks that are known or were seen to share their gradients."""


def judge_combine(script: Script) -> Combined:
    script.require("combine")
    judge = _CombineJudge(script)
    for place in range(script.steps):
        for view in script.at(place):
            if not view.step.is_skipped:
                judge.follow(view, script.at(place))
    verdict = judge.verdict
    if not (verdict.judged or verdict.findings):
        if why := script.why_not("combine") or next(iter(judge.unjudged), ""):
            link = LinkVerdict(unjudged=why)
        elif not judge.steps:
            link = LinkVerdict(unjudged="every step was skipped")
        elif any(view.passes for view in script.views()):
            link = LinkVerdict(unjudged="every gradient is zero", had_only_zeros=True)
        else:
            link = LinkVerdict(unjudged="no backward pass gave a gradient")
        return Combined(link, judge.mixes, judge.groups)
    if skipped := sum(script.at(place)[0].step.is_skipped for place in range(script.steps)):
        verdict.note(f"{count(skipped, 'step was', 'steps were')} skipped after an overflow")
    most = max((len(mix.passes[mix.view.rank]) for mix in judge.mixes), default=0)
    if verdict.findings:
        most = max(len(view.passes) for view in script.views())
    ranks = max((len(mix.passes) for mix in judge.mixes), default=1)
    summary = f"{count(len(judge.steps), 'step')} of {count(most, 'pass', 'passes')}"
    summary += f" on each of {ranks} ranks" * (ranks > 1)
    link = LinkVerdict(verdict, judge.warnings, summary, gaps=gaps_by_reason(judge.unjudged))
    return Combined(link, judge.mixes, judge.groups)


class _CombineJudge:
    def __init__(self, script: Script) -> None:
        self.script, self.verdict, self.warnings = script, Verdict(), Verdict()
        self.mixes: list[Mix] = []
        self.groups: dict[tuple[int, ...], set[str]] = collections.defaultdict(set)
        self.steps: set[int] = set()
        self.unjudged: dict[str, list[str]] = {}
        """The weights whose gradients were not judged, by reason."""
        self._whole: set[str] = set()

    def _leave_out(self, name: str, why: str) -> None:
        self.unjudged.setdefault(why, []).append(self.script.shown(name))

    def follow(self, view: StepView, everyone: Sequence[StepView]) -> None:
        self.steps.add(view.step.number)
        judge_stages(self.script, self.verdict, self.warnings, view, everyone)
        by_group: dict[tuple[tuple[int, ...], bool], list[str]] = {}
        for name, held in view.step.held.items():
            if not held.has_turn or not (held.is_trainable or name in view.gradients):
                continue
            if not self.script.ranks.keys() >= set(held.ranks):
                self._leave_out(name, "some of the ranks that share them left no record")
            else:
                by_group.setdefault(self._averaged_over(view, everyone, name), []).append(name)
        mixes = []
        for (ranks, is_known), names in by_group.items():
            peers = [w for w in everyone if w.rank in ranks]
            sums = Sums(view, peers, is_known)
            self.groups[ranks].update(names if is_known or self._is_alone(view, ranks) else ())
            if names := [name for name in names if not sums.is_silent(name)]:
                mixes.append(self._explain(sums, peers, names, is_known))
        if mixes:
            self.mixes.append(mix := max(mixes, key=lambda mix: len(mix.names)))
            peers = [w for w in everyone if w.rank in mix.passes]
            judge_clipping(self.script, self.verdict, self.warnings, mix.passes, view, peers)

    def _is_alone(self, view: StepView, ranks: Sequence[int]) -> bool:
        return len(ranks) == 1 and bool(self.script.ranks[view.rank].stages)

    def _averaged_over(
        self, view: StepView, everyone: Sequence[StepView], name: str
    ) -> tuple[tuple[int, ...], bool]:
        """The ranks whose passes may go into a weight's gradient, and whether they are known to."""
        records, ranks = self.script.ranks, view.step.held[name].ranks
        own = records[view.rank]
        alike = [
            w for w in everyone if name in w.step.held and records[w.rank].stages == own.stages
        ]
        has_it, team = tuple(w.rank for w in alike), [w for w in alike if w.rank in own.team]
        if len(team) < 2:
            return ranks or has_it, bool(ranks)
        is_known = not set(ranks) <= set(own.team)
        if _get_nearly_one_gradient(team, name):
            # A team's passes are one, so each member stands for the whole team.
            is_plain = not any(f"gradient/{name}" in each.summands for each in view.passes)
            self.groups[own.team].update([name] * (not is_plain or self._began_alike(team, name)))
            return self.script.lane(view.rank, ranks if is_known else has_it), is_known
        is_apart = is_known and not set(own.team) <= set(ranks)
        if is_apart and self._began_alike(team, name) and _are_given_others(team, name):
            self._add(self.warnings, view, [name], "unreduced", cause("never_reduced"))
        return ranks if is_known else has_it, is_known

    def _began_alike(self, peers: Sequence[StepView], name: str) -> bool:
        def start(peer: StepView) -> torch.Tensor:
            first = self.script.ranks[peer.rank].first
            views = (*(first.views if first else ()), *peer.neighbours)
            return next(view.before[name] for view in views if name in view.before)

        return _are_equal(list(map(start, peers)))

    def _explain(
        self, sums: Sums, peers: Sequence[StepView], names: list[str], is_known: bool
    ) -> Mix:
        view = sums.view
        fits, rest = sums.explain(names)
        is_reduced = is_known or any(len(fit.guess.ranks) > 1 for fit in fits)
        for fit in fits:
            self.verdict.judged += len(fit.names)
            self._judge_passes(view, fit, is_all=len(fit.names) > len(names) / 2)
            self._judge_ranks(peers, view, fit, is_known, is_reduced)
            self._judge_factor(peers, view, fit, is_known)
        if rest:
            self._judge_rest(sums, rest, is_doubtful=len(peers) > 1 and not is_known)
        is_plain = bool(fits) and len(fits[0].names) > len(names) / 2
        guess = fits[0].guess if is_plain else sums.nearest(names)
        passes = {w.rank: w.passes[guess.dropped :] for w in peers}
        mix = Mix(view, {rank: passes[rank] for rank in guess.ranks}, names=tuple(names))
        mix.line = next(iter(_writers(view, names)), "")
        if (
            mix.line
            or (is_plain and _is_summed_by_a_hook(view, fits[0]))
            or (len(guess.ranks) > 1 and not is_known)
        ):
            mix.factor = fits[0].factor if is_plain else None
        return mix

    def _add(
        self,
        verdict: Verdict,
        view: StepView,
        names: Sequence[str],
        kind: str,
        why: Cause | None,
        line: str = "",
        **values: float,
    ) -> None:
        for name in names:
            where = ("combine", view.step.number, self.script.shown(name))
            finding = Finding.of(kind, where, **values)  # type: ignore[arg-type]
            self.script.add(verdict, finding, line or view.step.line, why, view.rank)

    def _judge_passes(self, view: StepView, fit: Fit, is_all: bool) -> None:
        if fit.guess.is_stale:
            self._add(self.verdict, view, fit.names, "stale", cause("never_cleared"))
        dropped, kept = view.passes[: fit.guess.dropped], view.passes[fit.guess.dropped :]
        if lost := [own for own in dropped if not self._is_excused(view, own, kept)]:
            clears = (e.line for e in view.edits if e.kind == "clear" and e.after >= lost[0].number)
            if not is_all and (writers := _writers(view, fit.names)):
                self.verdict.note(f"the script zeroes some gradients, at {writers[0]}")
                return
            has_none = not any(name in view.gradients for name in fit.names)
            line = next(clears, "")
            if has_none and not (is_all or line):
                shown = some([self.script.shown(name) for name in fit.names])
                self.verdict.note(f"the script takes away the gradient of {shown}")
                return
            is_alike = not kept or any(_is_alike(one, other) for one in lost for other in kept)
            is_whole = is_as_whole_as_at_first(view, kept, self.script.ranks[view.rank].first)
            verdict = self.verdict if is_all and is_alike and not is_whole else self.warnings
            why = cause("cleared_too_soon")
            counts = {"lost": len(lost), "count": len(lost) + len(kept)}
            self._add(verdict, view, fit.names, "dropped", why, line, **counts)
        theirs = [own for own in kept if _trained_another(view, own)]
        mine = {own.site for own in kept if own not in theirs}
        if mine and (leaked := [own for own in theirs if own.site not in mine]):
            why = cause("cleared_too_late")
            self._add(self.warnings, view, fit.names, "leaked", why, leaked[0].line)

    def _is_excused(self, view: StepView, dropped: Backward, kept: Sequence[Backward]) -> bool:
        if _trained_another(view, dropped):
            return True
        given = view.of_pass[dropped.number]
        is_elsewhere = bool(kept) and all(dropped.site != own.site for own in kept)
        excuses = {
            "they were not finite": not all(torch.isfinite(given[key]).all() for key in given),
            "the weights then changed": kept and dropped.weights_mark != kept[-1].weights_mark,
            "that pass was for its inputs' gradients": is_elsewhere and dropped.reaches_inputs,
            "that pass came before the training": is_elsewhere
            and view.previous is None
            and sum(
                own.site == dropped.site for own in self.script.ranks[view.rank].passes.values()
            )
            == sum(own.site == dropped.site for own in view.passes)
            and self.script.steps > 1,
            "the script drops that batch": is_dropped_on_purpose(view, dropped, kept),
        }
        why = next((words for words, holds in excuses.items() if holds), "")
        if why:
            self.verdict.note(f"the gradients from {dropped.line} are thrown away; {why}")
        return bool(why)

    def _judge_ranks(
        self, peers: Sequence[StepView], view: StepView, fit: Fit, is_known: bool, is_reduced: bool
    ) -> None:
        if len(fit.guess.ranks) > 1:
            self.groups[fit.guess.ranks].update(fit.names)
        elif self.script.averages_weights:
            self.verdict.note("each rank steps by itself, and the script averages their weights")
        elif len(peers) > 1 and fit.guess.dropped < len(view.passes):
            line, names = view.passes[-1].line, list(fit.names)
            if not is_known:
                # Tensor parallelism leaves a norm's weight whole, with one gradient on all ranks.
                alike = [name for name in names if self._began_alike(peers, name)]
                whole = [name for name in alike if _get_one_gradient(peers, name)]
                self.groups[tuple(w.rank for w in peers)].update(whole)
                self._whole.update(whole)
                names = [n for n in alike if n not in self._whole and _are_given_others(peers, n)]
            why = cause("wrapper_bypassed" if is_known else "never_reduced")
            verdict = self.verdict if is_reduced else self.warnings
            if view.step.is_inside_no_sync:
                verdict, why = self.warnings, cause("stepped_inside_no_sync")
            self._add(verdict, view, names, "unreduced", why, line)

    def _judge_factor(
        self, peers: Sequence[StepView], view: StepView, fit: Fit, is_known: bool
    ) -> None:
        is_summed = not is_known and math.isclose(fit.factor, len(fit.guess.ranks), rel_tol=0.02)
        if fit.factor == 1 or is_summed or _is_summed_by_a_hook(view, fit):
            return
        team = [self.script.ranks[rank] for rank in self.script.ranks[view.rank].team]
        if math.isclose(fit.factor * len(team), 1, rel_tol=0.02) and _have_own_rows(team):
            return  # experts get the gradients of the whole team's losses, which are averaged
        if writers := _writers(view, fit.names):
            self.verdict.note(f"the script scales its gradients, at {writers[0]}")
        elif fit.factor < 1 and _has_the_stacks_norm(self.script, view, peers):
            self.verdict.note(f"the stack clips the gradients to a norm of {view.step.clip:g}")
        else:
            counts = {
                "loss_scale": view.scale_of(view.passes[-1]) if view.passes else 1,
                "replicas": len(fit.guess.ranks),
                "micro_batches": len(view.passes),
            }
            why = cause_of_factor(fit.factor, counts)
            values = {"times": fit.factor, "factor": fit.factor}
            line = next((edit.line for edit in view.edits if edit.kind == "hook"), "")
            self._add(self.verdict, view, fit.names, "stray_factor", why, line, **values)

    def _judge_rest(self, sums: Sums, names: list[str], is_doubtful: bool) -> None:
        view = sums.view
        grave = [name for name in names if not torch.isfinite(sums.given(name)).all()]
        self._add(self.verdict, view, grave, "not_finite", None)
        for name in (name for name in names if name not in grave):
            if (writers := _writers(view, [name])) and sums.is_masked(name):
                self.verdict.judged += 1
                self.verdict.note(f"the script zeroes some gradients, at {writers[0]}")
            elif writers:
                self._leave_out(name, f"the script sets gradients in its own way, at {writers[0]}")
            elif is_doubtful:
                self._leave_out(name, "which ranks share these weights is not known")
        if is_doubtful or not (wrong := [n for n in names if not _writers(view, [n])]):
            return
        weights = sums.weights_of_passes(wrong)
        figures = ", ".join(f"{round(weight, 4) + 0:.3g}" for weight in weights or ())
        why = cause("passes_weighed", weights=figures) if weights else None
        for name in wrong:
            right, limit = sums.expected(name, next(sums.guesses()))
            size = norm(right) or norm(sums.given(name))
            values = {"error": distance(sums.given(name), right) / size, "limit": limit / size}
            self._add(self.verdict, view, [name], "unexplained", why, "", **values)


def _writers(view: StepView, names: Sequence[str]) -> list[str]:
    """The lines that write to these gradients, less a stack's own, which are being judged."""
    wanted = set(names)
    return [
        edit.line or "an assignment to .grad"
        for edit in (() if view.step.is_stacks else view.edits)
        if edit.is_lossy or (edit.kind == "write" and not wanted.isdisjoint(edit.names))
    ]


def _is_summed_by_a_hook(view: StepView, fit: Fit) -> bool:
    """Whether a hook sums over the ranks. It need not divide by them if the loss has been."""
    has_hook = any(edit.kind == "hook" for edit in view.edits)
    whole = fit.factor * view.weight_of(view.passes)
    return has_hook and fit.factor != 1 and math.isclose(whole, 1, rel_tol=0.02)


def _trained_another(view: StepView, backward: Backward) -> bool:
    """Whether another optimizer has stepped on this pass, before this optimizer's later passes."""
    return any(
        backward in other.passes and other.step.passes < view.step.passes
        for other in view.neighbours
        if other.step.optimizer != view.step.optimizer
    )


def _is_alike(one: Backward, other: Backward) -> bool:
    lines = [[term.line for term in own.terms] for own in (one, other)]
    return one.site == other.site or (bool(lines[0]) and lines[0] == lines[1])


def _get_one_gradient(peers: Sequence[StepView], name: str) -> bool:
    lasts = [p.of_pass[p.passes[-1].number].get(f"gradient/{name}") for p in peers if p.passes]
    return len(lasts) == len(peers) and _are_equal(lasts)


def _are_given_others(peers: Sequence[StepView], name: str) -> bool:
    return not _are_equal([peer.gradients.get(name) for peer in peers])


def _are_equal(tensors: Sequence[torch.Tensor | None]) -> bool:
    first = tensors[0]
    return first is not None and all(t is not None and torch.equal(first, t) for t in tensors)


def _get_nearly_one_gradient(team: Sequence[StepView], name: str) -> bool:
    """A GPU adds up in another order on each rank."""
    key, first = f"gradient/{name}", team[0]
    for backward in (own for own in first.passes if name in own.types):
        one, near = (
            first.of_pass[backward.number][key],
            epsilon(backward.types[name], backward.narrowest),
        )
        for other in (peer.of_pass.get(backward.number, {}).get(key) for peer in team[1:]):
            if other is None or other.shape != one.shape:
                return False
            if distance(one, other) > max(1e-3, 2 * near) * norm(one):
                return False
    return True


def _have_own_rows(ranks: Sequence[RankRecord]) -> bool:
    rows = ([call.identity for own in r.passes.values() for call in own.forwards] for r in ranks)
    return len(set(map(tuple, rows))) > 1


def _has_the_stacks_norm(script: Script, view: StepView, peers: Sequence[StepView]) -> bool:
    squares: dict[object, float] = {}
    if script.ranks[view.rank].stages:  # a pipeline clips by the norm of all its stages
        peers = [own for own in script.views() if own.step.number == view.step.number]
    for peer in peers:
        for name, held in peer.step.held.items():
            key, is_part = (script.ranks[peer.rank].stages, name), name in peer.owned
            squares[key] = held.squares + squares.get(key, 0.0) * is_part
    total = math.sqrt(sum(squares.values()))
    return bool(view.step.clip) and math.isclose(total, view.step.clip or 0, rel_tol=0.02)
