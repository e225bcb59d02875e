"""Judging the optimizer apart from the model: an oracle is fed the step's own gradients."""

from __future__ import annotations

import contextlib
from typing import Callable, Collection, Mapping

import torch
from torch import Tensor

from truestep.engine.checks import states
from truestep.engine.measure.exact import Where, unequal
from truestep.engine.measure.floors import MARGIN, Gauge, report, tally
from truestep.engine.oracles.model import CpuModel
from truestep.engine.oracles.updates import ByRule, Expected, UpdateOracle
from truestep.engine.readers import snapshots
from truestep.engine.views import StepView
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.protocol.observed import Held
from truestep.trace import Step
from truestep.workloads.own import OwnWorkload

Shown = Callable[[str], str]
"""Gives a weight's name as findings show it."""


def judge_step(
    verdict: Verdict, doubts: Verdict, view: StepView, oracle: UpdateOracle, shown: Shown = str
) -> None:
    """Hold one step's weights and state against an oracle.

    A frozen weight that moves goes to `doubts`, since a script may mean that.
    """
    step, gauges = view.step, []
    for name, held in step.held.items():
        if name not in view.before:  # it is not this weight's turn
            continue
        where = ("update", step.number, shown(name))
        old, new = view.own(name, view.before[name]), view.own(name, view.after[name])
        if step.is_skipped:
            report(verdict, unequal(where, new, old, "moved_on_overflow"))
            continue
        if not (held.is_trainable or held.squares):
            report(doubts, unequal(where, new, old, "frozen_moved"))
        if right := oracle.move(name, old, new):
            gauges.append(_gauge(where, new.to(torch.float64, copy=True).sub_(old), right))
    for key, right in oracle.state():
        slot, _, name = key.partition("/")
        where, stored = (
            ("optimizer", step.number, f"{slot}/{shown(name)}"),
            view.state_after.get(key),
        )
        if stored is None or (own := view.own(name, stored)).shape != right.value.shape:
            report(verdict, Finding.of("missing_or_misshapen", where))
        else:
            gauges.append(_gauge(where, own, right))
    tally(verdict, gauges)


def _gauge(where: Where, actual: Tensor, right: Expected) -> Gauge:
    pair = (own if right.mask is None else own * right.mask for own in (actual, right.value))
    gauge = Gauge.measure(*where, next(pair), next(pair), right.floor, right.slack)
    for noise in right.noises:
        gauge.widen(noise)
    return gauge


def wrong_scale(view: StepView, found: float, right: float) -> Finding:
    """The finding on a loss scale that a step has left at `found`."""
    where = ("update", view.step.number, "loss scale")
    return Finding.of("other_number", where, found=found, right=right)


def judge_updates(cpu: CpuModel, clipping_bites: bool = False) -> Verdict:
    """Judge each step of a trace by its spec's rule."""
    verdict = Verdict()
    if not states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        return verdict
    if not (cpu.shows_gradients or cpu.workload.known_gradient):
        raise Unsupported("without gradients an optimizer can be judged only on the probe")
    numerics = cpu.numerics
    is_plain = cpu.shows_gradients and not numerics.gradients_recombined
    if is_plain and numerics.optimizer == numerics.adam_step == numerics.clip_norm == "fp32":
        # A twin can only widen the limits, so a run that is within the least floors needs none.
        with contextlib.suppress(_NeedsTwin):
            return _judge_by_rule(cpu, clipping_bites, has_twin=False)
    return _judge_by_rule(cpu, clipping_bites, has_twin=True)


class _NeedsTwin(Exception):
    pass


def _judge_by_rule(cpu: CpuModel, clipping_bites: bool, has_twin: bool) -> Verdict:
    verdict, oracle, scales = Verdict(), ByRule(cpu, has_twin), _ScaleRule(cpu)
    for step in snapshots.history(cpu.trace):
        assert step.before and step.after  # noqa: PT018
        own = verdict if step in cpu.trace.steps else Verdict()
        view = snapshots.step_view(
            cpu.trace, step, _held(cpu, step), gradients_for_update(cpu, step)
        )
        old, new = step.before.loss_scale, step.after.loss_scale
        if new not in (allowed := scales.allowed(old, new, view.step.is_skipped)):
            report(own, wrong_scale(view, new, allowed[0]))
        oracle.begin(view)
        judge_step(own, own, view, oracle)
        if not has_twin and (own.findings or own.closest > 1 / MARGIN):
            raise _NeedsTwin
        counted = own.judged  # equal copies must not make up for blind updates
        states.check_copies(own, cpu, step.after, "update")
        own.judged = counted
    final = snapshots.tensors(cpu.trace.final, "optimizer")
    if "optimizer_state" in cpu.trace.features and oracle.exact.state and not final:
        verdict.findings.append(Finding.of("no_state_shown", ("activity", 0, "optimizer_state")))
    if final and oracle.exact.state:
        _note_slots(verdict, final, oracle.exact.state)
    if clipping_bites and not oracle.has_clipped:
        if isinstance(cpu.workload, OwnWorkload) and not verdict.findings:
            # Only the built-in workloads are made to have gradients that are large enough.
            raise Unsupported(f"the model's gradients are too small to clip at {cpu.spec.clip:g}")
        where = ("activity", 0, "clipping")
        verdict.findings.append(Finding.of("never_clipped", where, clip=cpu.spec.clip))
    return verdict


def _held(cpu: CpuModel, step: Step) -> dict[str, Held]:
    """The step's weights, less the frozen ones that were not stored again: those have not moved."""
    before, after = (snapshots.tensors(state, "weights") for state in (step.before, step.after))
    masters = snapshots.tensors(step.after, "masters")
    return {
        name: Held(0, "", is_trainable=weight.requires_grad)
        for name, weight in cpu.parameters.items()
        if weight.requires_grad or name in masters or not after.shares(name, before)
    }


def _note_slots(verdict: Verdict, shown: Mapping[str, Tensor], kept: Collection[str]) -> None:
    """Say which state had no counterpart. A step count or another lone number is not state."""
    samples = {key.partition("/")[0]: key for key in shown}
    verdict.absent_slots = [slot for slot in kept if slot not in samples]
    verdict.unknown_slots = [
        slot for slot, key in samples.items() if slot not in kept and shown[key].ndim
    ]


def gradients_for_update(cpu: CpuModel, step: Step) -> Mapping[str, Tensor]:
    """The gradients for an update: the target's own if shown, less zeros for unused tensors."""
    if step.number == cpu.spec.overflow_step:
        return {}
    shown = snapshots.tensors(step.after, "gradients")
    if cpu.shows_gradients:
        zeros = [] if cpu.numerics.unused_get_zeros else [n for n in shown if not shown[n].any()]
        if not zeros or cpu.trace.workload.obstacle:
            return shown
    exact = cpu.replay_step(step).gradients
    return shown.without(set(zeros) - set(exact)) if cpu.shows_gradients else exact


class _ScaleRule:
    """The loss scales that a spec allows after each step in turn."""

    def __init__(self, cpu: CpuModel) -> None:
        self._cpu, self._good_steps = cpu, 0

    def allowed(self, old: float, new: float, overflowed: bool) -> list[float]:
        spec, good_steps = self._cpu.spec, self._good_steps + 1
        self._good_steps = good_steps if new == old else 0
        if spec.loss_scaling != "dynamic":
            return [spec.first_loss_scale]
        if overflowed:
            return [old / 2]
        # Stacks differ by one in how they count the steps before the scale grows, and
        # some keep counting through a load of weights alone.
        counts = self._cpu.origin().trace.start.name != "loaded"
        early = counts and good_steps < spec.scale_growth_steps
        late = counts and good_steps > spec.scale_growth_steps
        return [old] if early else [2 * old] if late else [old, 2 * old]
