"""Judging each step's loss, gradients and buffers from the target's own weights."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import torch
from torch import Tensor

from truestep.engine.checks import states
from truestep.engine.checks.own_backward import judge_own_backward
from truestep.engine.checks.unquantised import judge_unquantised
from truestep.engine.measure.arithmetic import RoundedSoftmaxSums
from truestep.engine.measure.exact import identical
from truestep.engine.measure.floors import (
    LEAST_FLOOR,
    Gauge,
    distance,
    needs_no_twin,
    norm,
    report,
    settle,
    spacing,
    tally,
)
from truestep.engine.oracles.model import CpuModel, StepOutcome
from truestep.engine.oracles.taped import Oracle
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.trace import Evaluation, Step


def judge_gradients(cpu: CpuModel, whole_batch: bool = False, with_twin: bool = False) -> Verdict:
    """Judge losses and gradients. With `whole_batch`, the exact model sees all rows at once.

    `with_twin` runs a twin even where none is needed, to count the steps that are unlike it.
    """
    verdict = Verdict()
    if not states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        return verdict
    states.check_start(verdict, cpu)
    verdict.judged = 0  # equal starting weights must not make up for blind gradients
    for step in cpu.trace.steps:
        _judge_step(verdict, cpu, step, whole_batch, with_twin)
    return verdict


def _judge_step(
    verdict: Verdict, cpu: CpuModel, step: Step, whole_batch: bool, with_twin: bool
) -> None:
    oracle = Oracle(cpu, step)
    exact = oracle.outcome(whole_batch=whole_batch)
    verdict.curves.setdefault("CPU, from the same weights", []).append(
        (step.number, float(exact.loss))
    )
    clip = clip_shown(cpu, exact)
    gauges = []
    if step.loss is not None:
        loss = torch.tensor(step.loss, dtype=torch.float64)
        gauges.append(Gauge.measure("forward", step.number, "loss", loss, exact.loss))
    if step.number != cpu.spec.overflow_step:
        shown, slack = shown_gradients(cpu, step)
        states.check_names(verdict, "gradient", step.number, shown, exact.gradients, cpu.parameters)
        for name, parameter in cpu.parameters.items():
            if name in shown and snapshots.shape_in(shown, name) == parameter.shape:
                right = _times(
                    exact.gradients.get(name, torch.zeros(()).expand(parameter.shape)), clip
                )
                where = ("gradient", step.number, name)
                gauges.append(Gauge.measure(*where, shown[name], right, slack=slack.get(name)))

    def run_twin(twin: int) -> None:
        outcome = oracle.outcome(twin)
        twin_clip = clip_shown(cpu, outcome)
        if twin == 0 and step.number != cpu.spec.overflow_step:
            verdict.steps_unlike_the_twin += any(
                name in shown and not identical(shown[name], _times(gradient, twin_clip))
                for name, gradient in outcome.gradients.items()
            )
        for gauge in gauges:
            if gauge.stage == "forward":
                gauge.widen(distance(outcome.loss, exact.loss))
            elif gauge.name in exact.gradients:
                ours = _times(outcome.gradients.get(gauge.name, torch.zeros(())), twin_clip)
                gauge.widen(distance(ours, _times(exact.gradients[gauge.name], clip)))

    failed = {(finding.stage, finding.tensor) for finding in verdict.findings}
    gauges = [gauge for gauge in gauges if (gauge.stage, gauge.name) not in failed]
    if zeros := [g for g in gauges if g.over and g.size == 0 and g.name in exact.gradients]:
        with RoundedSoftmaxSums(cpu.nudge):
            rounded = oracle.outcome(0).gradients
        for gauge in zeros:
            gauge.widen(clip * norm(rounded.get(gauge.name, torch.zeros(()))))
    if with_twin or not _is_clear(cpu, gauges):
        verdict.twins += settle(gauges, run_twin, cpu.workload.smooth, len(failed))
    tally(verdict, gauges)
    if step.number != cpu.spec.overflow_step:
        if cpu.quantises:
            judge_unquantised(verdict, oracle, shown, slack, functools.partial(clip_shown, cpu))
        if cpu.has_own_backward:
            judge_own_backward(oracle.verdict, cpu, step)
        for finding in oracle.verdict.findings:
            report(verdict, finding)
        for line in oracle.verdict.notes:
            verdict.note(line)
        verdict.backward_not_judged += oracle.verdict.backward_not_judged
    if cpu.shows_gradients and cpu.numerics.compute != "fp32":
        _require_narrow_arithmetic(verdict, cpu, gauges)


def _is_clear(cpu: CpuModel, gauges: Sequence[Gauge]) -> bool:
    """In fewer bits so small an error is luck or a fault, and the limit is the twin's to tell."""
    return cpu.numerics.compute == "fp32" and not cpu.numerics.tf32 and needs_no_twin(gauges)


def _require_narrow_arithmetic(verdict: Verdict, cpu: CpuModel, gauges: Sequence[Gauge]) -> None:
    """Report a target that ignores the precision: it passes with ease, and proves nothing of it."""
    if cpu.workload.known_gradient:
        return  # the probe's gradient is its input, which 16 bits hold exactly
    noisy = [
        g for g in gauges if g.stage == "gradient" and g.size > g.floor > 8 * LEAST_FLOOR * g.size
    ]
    if len(noisy) > len(gauges) / 2 and all(g.error < LEAST_FLOOR * g.size for g in noisy):
        finding = Finding.of("too_exact", ("activity", 0, cpu.numerics.compute))
        report(verdict, finding.because(cause("setting_ignored")))


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def clip_shown(cpu: CpuModel, outcome: StepOutcome) -> float:
    if not cpu.numerics.gradients_clipped:
        return 1.0
    return cpu.optimizer(is_twin=False).clip_factor(outcome.gradients.values())


def shown_gradients(cpu: CpuModel, step: Step) -> tuple[Mapping[str, Tensor], dict[str, Tensor]]:
    """The target's gradients, and what each element may be off for having been read indirectly."""
    if cpu.shows_gradients:
        return snapshots.tensors(step.after, "gradients"), {}
    spec = cpu.spec
    if not spec.algorithm.is_plain_sgd or spec.clip is not None or spec.schedule != "constant":
        raise Unsupported("only a plain SGD step reveals gradients that a target does not show")
    before, after = (snapshots.updated_weights(state) for state in (step.before, step.after))
    revealed, slack = {}, {}
    for name in cpu.parameters:
        old, new = before[name], after[name]
        rate = spec.hyperparameters(old.ndim)[0]
        revealed[name] = (old.double() - new.double()) / rate
        gaps = 1.0 if cpu.numerics.stochastic_rounding else 0.5
        slack[name] = spacing(new, new.dtype) * gaps / rate
    return revealed, slack


def judge_buffers(cpu: CpuModel) -> Verdict:
    """Judge the buffers of replica 0, which sees only its own micro-batches."""
    verdict = Verdict()
    if states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        states.check_start(verdict, cpu, buffers_only=True)
        verdict.judged = 0  # only the steps count as judged
        for step in cpu.trace.steps:
            _judge_buffers(verdict, cpu, step)
    return verdict


def _judge_buffers(verdict: Verdict, cpu: CpuModel, step: Step) -> None:
    after, exact = snapshots.tensors(step.after, "weights"), cpu.replay_step(step).buffers
    gauges = []
    for name, right in exact.items():
        where = ("buffer", step.number, name)
        if right.is_floating_point():
            gauges.append(Gauge.measure(*where, after[name], right))
        elif not identical(after[name], right):
            kind = "other_count" if right.numel() == 1 else "differs"
            report(verdict, Finding.of(kind, where, found=after[name], right=right))

    def run_twin(twin: int) -> None:
        buffers = cpu.replay_step(step, twin).buffers
        for gauge in gauges:
            gauge.widen(distance(buffers[gauge.name], exact[gauge.name]))

    if not _is_clear(cpu, gauges):
        verdict.twins += settle(gauges, run_twin, cpu.workload.smooth)
    tally(verdict, gauges)


def judge_evaluations(cpu: CpuModel) -> Verdict:
    verdict = Verdict()
    for evaluation in cpu.trace.evaluations:
        _judge_evaluation(verdict, cpu, evaluation)
    return verdict


def _judge_evaluation(verdict: Verdict, cpu: CpuModel, evaluation: Evaluation) -> None:
    batch, spec = cpu.batch(evaluation.batch), cpu.spec
    # Evaluation averages over micro-batches, however training weighs them.
    share = [1 / (spec.accumulation * spec.replicas)] * spec.accumulation

    def loss(twin: int | None) -> Tensor:
        parts = []
        for replica in range(spec.replicas):
            rank = replica if cpu.numerics.buffers_per_replica else 0
            weights = snapshots.tensors(evaluation.state, "weights", rank)
            shares = [share if other == replica else [] for other in range(spec.replicas)]
            parts.append(cpu.replay(weights, batch, twin=twin, training=False, shares=shares).loss)
        return torch.stack(parts).sum()

    exact, shown = loss(None), torch.tensor(evaluation.loss, dtype=torch.float64)
    gauge = Gauge.measure("evaluation", evaluation.state.step, "loss", shown, exact)
    verdict.twins += settle(
        [gauge], lambda twin: gauge.widen(distance(loss(twin), exact)), cpu.workload.smooth
    )
    tally(verdict, [gauge])
