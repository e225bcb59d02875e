"""The link `update`: each step against its optimizer's rule, run in float64 on the same state."""

from __future__ import annotations

import contextlib
import math

import torch

from truestep.engine.checks.links.record import Script, gaps_by_reason
from truestep.engine.checks.updates import judge_step, wrong_scale
from truestep.engine.measure.floors import distance, forgiven_norm, norm, spacing
from truestep.engine.oracles.natives import readings
from truestep.engine.oracles.updates import ByClass
from truestep.engine.views import RankRecord, Section, StepView
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.findings.phrases import count
from truestep.protocol.observed import BY_HAND
from truestep.protocol.watched import LinkVerdict

_MOSTLY = 0.5


def judge_update(script: Script, wrong_kernel: Cause | None) -> LinkVerdict:
    script.require("update")
    judge = _StepJudge(script, wrong_kernel)
    reasons: dict[str, set[int]] = {}
    for view in script.views():
        try:
            judge.follow(view)
        except Unsupported as reason:
            why = f"{view.step.kind} cannot be run in float64: {reason}"
            reasons.setdefault(why, set()).add(view.step.number)
    judge.look_at_all_steps()
    if not (judge.steps or judge.verdict.findings):
        raise Unsupported(next(iter(reasons), "no step had a gradient to apply"))
    gaps = [f"{count(len(steps), 'step')}, since {why}" for why, steps in reasons.items()]
    gaps += gaps_by_reason(judge.unjudged)
    kinds = " and ".join(dict.fromkeys(judge.steps.values()))
    summary = f"{count(len(judge.steps), 'step')} of {kinds} on {count(len(judge.names), 'tensor')}"
    return LinkVerdict(judge.verdict, judge.warnings, summary, gaps=tuple(gaps))


class _StepJudge:
    def __init__(self, script: Script, wrong_kernel: Cause | None) -> None:
        self._script, self._wrong_kernel = script, wrong_kernel
        self.verdict, self.warnings = Verdict(), Verdict()
        self.steps: dict[int, str] = {}
        self.names: set[str] = set()
        self.unjudged: dict[str, list[str]] = {}
        """The weights whose updates were not judged, by reason."""
        self._swallowed: dict[str, tuple[StepView, float, float]] = {}
        """For each 16-bit weight at its last step, the squares of its update: lost, and in all."""

    def _add(self, verdict: Verdict, view: StepView, finding: Finding, why: Cause | None) -> None:
        self._script.add(verdict, finding, view.step.line, why, view.rank)

    def _leave_out(self, name: str, why: str) -> None:
        self.unjudged.setdefault(why, []).append(self._script.shown(name))

    def _where(self, view: StepView, name: str) -> tuple[str, int, str]:
        return "update", view.step.number, self._script.shown(name)

    def follow(self, view: StepView) -> None:
        step = view.step
        self._judge_masters(view)
        self._judge_scale(view)
        oracle, own, doubts = self._by_a_known_rule(view) or self._judged(view)
        self._script.absorb(self.warnings, doubts, step.line, None, view.rank)
        if step.is_skipped:
            return self._script.absorb(self.verdict, own, step.line, None, view.rank)
        for name in oracle.unfit:
            self._leave_out(name, "the rule gives no finite weights of that shape")
        for name, move in oracle.moves.items():
            if step.held[name].dtype in ("float16", "bfloat16") and move.any():
                stood = view.own(name, view.after[name] == view.before[name])
                self._swallowed[name] = view, norm(move[stood]) ** 2, norm(move) ** 2
        if own.findings and step.kind == BY_HAND:
            raise Unsupported("it is not plain SGD, and no other rule is known")
        if own.findings and step.is_trial_partial and not oracle.rule:
            raise Unsupported("it moves a tensor by what other tensors or ranks hold")
        for name in (name for name in view.gradients if name not in oracle.tried):
            self._leave_out(name, f"{step.kind} is tried only on the smallest tensors")
        self._script.absorb(self.verdict, own, step.line, self._wrong_kernel, view.rank)
        if view.gradients:
            self.steps[step.number] = step.kind
            self.names |= oracle.tried
        if not (oracle.rule or hasattr(torch.optim, step.kind)):
            how = "on the CPU" if step.is_native else "in float64"
            self.verdict.note(f"{step.kind} is held to its own code, run {how}")

    def _judged(self, view: StepView) -> tuple[ByClass, Verdict, Verdict]:
        oracle, own, doubts = ByClass(view), Verdict(), Verdict()
        judge_step(own, doubts, view, oracle, self._script.shown)
        return oracle, own, doubts

    def _by_a_known_rule(self, view: StepView) -> tuple[ByClass, Verdict, Verdict] | None:
        """Judge a step whose own code is a native kernel, or was not tried on all tensors."""
        step, claimed = view.step, []
        is_native = bool(step.no_trial) or step.is_native
        if step.rule or step.is_skipped or not (is_native or step.is_trial_partial):
            return None
        for reading in readings(view):
            with contextlib.suppress(Unsupported):
                oracle, own, _ = found = self._judged(reading.view)
                if not (own.findings or oracle.unfit):
                    is_fitted = not all("lr" in group for group in step.groups)
                    how = ", with settings that were fitted to its first step" * is_fitted
                    self.verdict.note(f"{step.kind} is held to torch's {oracle.rule}{how}")
                    return found
                claimed += [found] * reading.is_claimed
        if step.no_trial and not claimed:
            raise Unsupported(f"{step.no_trial}; nor does it follow a rule of torch's")
        if not (is_native and claimed):
            return None
        self.verdict.note(f"{step.kind} is held to the rule that its name and its settings state")
        return min(claimed, key=lambda found: (len(found[0].unfit), len(found[1].findings)))

    def _judge_scale(self, view: StepView) -> None:
        """torch's scaler lowers the scale after each overflow. A stack's own may wait for more."""
        last, new = view.previous, view.step.loss_scale
        if last and last.step.is_skipped and last.step.optimizer == view.step.optimizer:
            old = last.step.loss_scale
            if last.step.scale_growth is not None and old and new and new >= old:
                self._add(
                    self.warnings, last, wrong_scale(last, new, old / 2), cause("loss_scale_stuck")
                )

    def _judge_masters(self, view: StepView) -> None:
        values, owned = self._script.ranks[view.rank].between_steps(view.step.number)
        for name, held in view.step.held.items():
            working, master = values.get(name), view.after.get(name)
            if working is None or master is None or working.shape != master.shape:
                continue
            both = torch.ones_like(master, dtype=torch.bool)
            both &= view.owned.get(name, both) & owned.get(name, both)
            off = (working.double() - master.double())[both]
            if not forgiven_norm(off, spacing(master[both], working.dtype)) > 0:
                continue
            if held.is_master:
                finding = Finding.of("not_its_master", self._where(view, name))
                self._add(self.verdict, view, finding, None)
            else:
                self.verdict.note("the script itself changes weights between steps")

    def look_at_all_steps(self) -> None:
        lost = sum(squares for _, squares, _ in self._swallowed.values())
        whole = sum(squares for _, _, squares in self._swallowed.values())
        for name, (view, own_lost, own_whole) in self._swallowed.items():
            if lost > _MOSTLY * whole and own_lost > _MOSTLY * own_whole:
                share, dtype = math.sqrt(own_lost / own_whole), view.step.held[name].dtype
                finding = Finding.of("swallowed", self._where(view, name), share=share, dtype=dtype)
                self._add(self.warnings, view, finding, cause("needs_masters"))
        views = list(self._script.views())
        for number in dict.fromkeys(view.step.optimizer for view in views):
            own = [view for view in views if view.step.optimizer == number]
            has_gradients = any(held.squares for view in own for held in view.step.held.values())
            if not (has_gradients or any(view.passes or view.gradients for view in own)):
                is_only = not self.steps and bool(self._script.ranks[own[0].rank].passes)
                finding = Finding.of(
                    "no_gradients", ("update", own[0].step.number, own[0].step.kind)
                )
                why = cause("optimizer_holds_others") if is_only else None
                self._add(self.verdict if is_only else self.warnings, own[0], finding, why)
        for rank in self._script.one_of_each_stage():
            alike = [w for w in views if self._script.ranks[w.rank].stages == rank.stages]
            self._judge_strays(rank, alike)

    def _judge_strays(self, rank: RankRecord, views: list[StepView]) -> None:
        held = {name for view in views for name in view.step.held}
        if self._script.why_not("update") or not rank.openings:
            return
        (opening, first), (_, last) = (rank.openings[at(rank.openings)] for at in (min, max))
        held.update(opening.stepped)
        models = {name.partition(":")[0] for name in held}
        for backward in (own for own in rank.passes.values() if own.accumulates):
            sampled = Section(rank.of_pass[backward.number], "gradient")
            for name in (name for name in backward.types if name not in held and name in sampled):
                model, key = name.partition(":")[0], f"value/{name}"
                if key in first and key in last and distance(first[key], last[key]):
                    self._leave_out(name, "the script moves these weights, and no optimizer does")
                elif model in opening.resting_models and model not in models:
                    self.verdict.note(f"{model} is not trained, and its gradients go unused")
                else:
                    where = ("update", rank.step_of(backward), self._script.shown(name))
                    self._script.add(
                        self.warnings, Finding.of("in_no_optimizer", where), backward.line
                    )
