"""Judging the optimizer apart from the model: CPU optimizers are fed the target's gradients."""

from __future__ import annotations

import math
from typing import Collection, Mapping

import torch
from torch import Tensor

from truestep.engine.checks import states
from truestep.engine.measure.floors import (
    FLOAT32_EPSILON,
    Gauge,
    distance,
    norm,
    pieces,
    report,
    spacing,
    tally,
)
from truestep.engine.oracles import snapshots
from truestep.engine.oracles.model import CpuModel
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.toolkit import DTYPES
from truestep.trace import Step, Trace
from truestep.workloads.own import OwnWorkload


def history(trace: Trace) -> list[Step]:
    """Every step that shaped the optimizer's state up to the end of `trace`."""
    whole = Trace.read(trace.folder)
    earlier = history(Trace.read(whole.resumed_from)) if whole.resumed_from else []
    last = trace.steps[-1].number if trace.steps else whole.start.step
    earlier = [step for step in earlier if step.number <= whole.start.step]
    return earlier + [step for step in whole.steps if step.number <= last]


def judge_updates(cpu: CpuModel, clipping_bites: bool = False) -> Verdict:
    verdict = Verdict()
    if not states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        return verdict
    if not (cpu.shows_gradients or cpu.workload.known_gradient):
        raise Unsupported("without gradients an optimizer can be judged only on the probe")
    judge = _UpdateJudge(cpu)
    for step in history(cpu.trace):
        judge.follow(step, verdict if step in cpu.trace.steps else Verdict())
    final = snapshots.tensors(cpu.trace.final, "optimizer")
    if "optimizer_state" in cpu.trace.features and judge.exact.state and not final:
        verdict.findings.append(Finding.of("no_state_shown", ("activity", 0, "optimizer_state")))
    if final and judge.exact.state:
        _note_slots(verdict, final, judge.exact.state)
    if clipping_bites and not judge.clipped:
        if isinstance(cpu.workload, OwnWorkload) and not verdict.findings:
            # Only the built-in workloads are made to have gradients that are large enough.
            raise Unsupported(f"the model's gradients are too small to clip at {cpu.spec.clip:g}")
        where = ("activity", 0, "clipping")
        verdict.findings.append(Finding.of("never_clipped", where, clip=cpu.spec.clip))
    return verdict


def _note_slots(verdict: Verdict, shown: Mapping[str, Tensor], kept: Collection[str]) -> None:
    """Say which state had no counterpart. A step count or another lone number is not state."""
    samples = {key.partition("/")[0]: key for key in shown}
    verdict.absent_slots = [slot for slot in kept if slot not in samples]
    verdict.unknown_slots = [
        slot for slot, key in samples.items() if slot not in kept and shown[key].ndim
    ]


def gradients_for_update(cpu: CpuModel, step: Step) -> Mapping[str, Tensor]:
    """The gradients for an update: the target's own if shown, less zeros for unused tensors."""
    shown = snapshots.tensors(step.after, "gradients")
    if cpu.shows_gradients:
        zeros = [] if cpu.numerics.unused_get_zeros else [n for n in shown if not shown[n].any()]
        if not zeros or cpu.trace.workload.obstacle:
            return shown
    weights, masks = snapshots.tensors(step.before, "weights"), cpu.weight_masks(step.number)
    exact = cpu.replay(weights, cpu.batch(step.batch), masks=masks).gradients
    return shown.without(set(zeros) - set(exact)) if cpu.shows_gradients else exact


def _norm_with(tensor: Tensor, stride: float) -> float:
    """The norm of the elements' sizes, each with `stride` added."""
    return math.hypot(*(norm(piece.abs().add_(stride)) for piece in pieces(tensor)))


class _UpdateJudge:
    def __init__(self, cpu: CpuModel) -> None:
        self.cpu = cpu
        self.exact, self.twin = cpu.optimizer(is_twin=False), cpu.optimizer(is_twin=True)
        self.generator = torch.Generator().manual_seed(0)
        self.clipped = False
        self.good_steps = 0
        # On a tensor of a few elements, the one twin may happen to round almost perfectly.
        self.rounding = torch.finfo(DTYPES[cpu.numerics.optimizer]).eps / 2

    def follow(self, step: Step, verdict: Verdict) -> None:
        cpu = self.cpu
        assert step.after is not None
        before, after = (
            snapshots.updated_weights(step.before),
            snapshots.updated_weights(step.after),
        )
        overflowed = step.number == cpu.spec.overflow_step
        self._check_loss_scale(verdict, step, overflowed)
        gradients = {} if overflowed else gradients_for_update(cpu, step)
        unclipped = not (cpu.shows_gradients and cpu.numerics.gradients_clipped)
        clip, twin_clip = (
            optimizer.clip_factor(gradients.values()) if unclipped else 1.0
            for optimizer in (self.exact, self.twin)
        )
        if cpu.spec.clip is not None and not self.clipped:
            # Gradients that are shown clipped have about the threshold's norm.
            self.clipped = math.sqrt(sum(norm(g) ** 2 for g in gradients.values())) > (
                cpu.spec.clip * (1.0 if unclipped else 0.95)
            )
        masks = cpu.weight_masks(step.number)
        gauges = []
        for name in cpu.parameters:
            old, new = before[name], after[name]
            if overflowed or name not in cpu.trainable:
                kind = "moved_on_overflow" if overflowed else "frozen_moved"
                states.require_equal(verdict, ("update", step.number, name), new, old, kind)
                verdict.judged -= 1  # standing still must not make up for blind updates
                continue
            gradient = gradients.get(name)
            right = self.exact.update(name, old, gradient, clip)
            twin = self.twin.update(name, old, self._blur(gradient), twin_clip)
            if name in masks:
                right, twin = right * masks[name], twin * masks[name]
            gauges.append(self._gauge(step, name, old, new, right, twin))
        if not overflowed:
            self.exact.finish_step()
            self.twin.finish_step()
        tally(verdict, gauges + self._state_gauges(verdict, step))
        counted = verdict.judged
        states.check_copies(verdict, cpu, step.after, "update")
        verdict.judged = counted

    def _blur(self, gradient: Tensor | None) -> Tensor | None:
        """Move the twin's gradient as far as the optimizer's may be from the one we hold.

        Adam magnifies that wherever an element is about as small as eps.
        """
        numerics = self.cpu.numerics
        if gradient is None or (self.cpu.shows_gradients and not numerics.gradients_recombined):
            return gradient
        signs = torch.randint(2, gradient.shape, generator=self.generator) * 2 - 1
        if not self.cpu.shows_gradients:
            info = torch.finfo(DTYPES[numerics.compute])
            underflow = info.tiny / self.cpu.spec.first_loss_scale
            return gradient + (gradient.abs() + underflow) * (gradient != 0) * signs * info.eps
        present = gradient != 0
        typical = norm(gradient) / math.sqrt(max(1, int(present.sum())))
        blur = present * (4 * FLOAT32_EPSILON * typical)
        if numerics.reduction != "fp32":
            # The sum is rounded once, and from three replicas on its partial sums are too.
            info, spec = torch.finfo(DTYPES[numerics.reduction]), self.cpu.spec
            sizes = gradient.abs() + info.tiny / spec.first_loss_scale
            blur = blur + present * (sizes + typical * (spec.replicas > 2)) * info.eps / 2
        return gradient + signs * blur

    def _gauge(
        self, step: Step, name: str, old: Tensor, new: Tensor, right: Tensor, twin: Tensor
    ) -> Gauge:
        stride = self.exact.rate(old) if self.cpu.spec.algorithm.is_adaptive else 0.0
        slack = None
        if new.element_size() < 4:
            gaps = 1.0 if self.cpu.numerics.stochastic_rounding else 0.5
            slack = spacing(torch.maximum(right.abs(), new.double().abs()), new.dtype) * gaps
        old = old.double()
        change, right_change = new.to(torch.float64, copy=True).sub_(old), right - old
        floor = max(
            distance(twin, right),
            FLOAT32_EPSILON * _norm_with(right, stride),
            self.rounding * _norm_with(right_change, stride),
        )
        return Gauge.measure("update", step.number, name, change, right_change, floor, slack)

    def _state_gauges(self, verdict: Verdict, step: Step) -> list[Gauge]:
        gauges = []
        masked = self.cpu.weight_masks(step.number)
        for slot, exact in self.exact.state.items():
            shown = snapshots.tensors(step.after, f"optimizer/{slot}")
            for name in exact if shown else ():
                where = ("optimizer", step.number, f"{slot}/{name}")
                if name not in shown or shown.shape(name) != exact[name].shape:
                    report(verdict, Finding.of("missing_or_misshapen", where))
                    continue
                own, right = shown[name], exact[name]
                if name in masked:  # behind it a stack may keep old momentum or clear it
                    own, right = own * masked[name], right * masked[name]
                gauge = Gauge.measure(*where, own, right)
                gauge.widen(distance(self.twin.state[slot][name], exact[name]))
                gauge.widen(self.rounding * self.exact.bulk[slot, name])
                gauges.append(gauge)
        return gauges

    def _check_loss_scale(self, verdict: Verdict, step: Step, overflowed: bool) -> None:
        assert step.before is not None
        assert step.after is not None
        spec, old, new = self.cpu.spec, step.before.loss_scale, step.after.loss_scale
        self.good_steps += 1
        if spec.loss_scaling != "dynamic":
            allowed = [spec.first_loss_scale]
        elif overflowed:
            allowed = [old / 2]
        else:
            # Stacks differ by one in how they count the steps before the scale grows, and
            # some keep counting through a load of weights alone.
            counts = self.cpu.origin().trace.start.name != "loaded"
            early = counts and self.good_steps < spec.scale_growth_steps
            late = counts and self.good_steps > spec.scale_growth_steps
            allowed = [old] if early else [2 * old] if late else [old, 2 * old]
        if new != old:
            self.good_steps = 0
        if new not in allowed:
            where = ("update", step.number, "loss scale")
            report(verdict, Finding.of("other_number", where, found=new, right=allowed[0]))
