"""CPU runs that go on from their own weights, as real training does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

import torch
from torch import Tensor

from truestep.engine.checks import states
from truestep.engine.measure.arithmetic import round_for_storage
from truestep.engine.measure.floors import Gauge, distance, settle, tally
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.trace import Step


@dataclass
class FreeStep:
    loss: Tensor
    gradients: dict[str, Tensor]
    weights: dict[str, Tensor]
    """Parameters and buffers after the step."""


def free_run(cpu: CpuModel, steps: Sequence[Step], twin: int | None) -> Iterator[FreeStep]:
    """Train from the trace's start on the batches of `steps`: exactly, or as a twin."""
    start = cpu.trace.start
    weights = dict(snapshots.updated_weights(start))
    if twin is None:
        weights = {n: w.double() if w.is_floating_point() else w for n, w in weights.items()}
    rounds = twin is not None and not snapshots.tensors(start, "masters")
    optimizer = cpu.optimizer(is_twin=twin is not None)
    generator = torch.Generator().manual_seed(twin or 0)
    for step in steps:
        masks = cpu.weight_masks(step.number)
        weights.update({name: weights[name] * masks[name] for name in masks})
        scale = (step.before or start).loss_scale
        batch = cpu.batch(step.batch)
        outcome = cpu.replay(weights, batch, twin=twin, loss_scale=scale, masks=masks)
        weights.update(outcome.buffers)
        if step.number != cpu.spec.overflow_step:
            clip = optimizer.clip_factor(outcome.gradients.values())
            for name in cpu.trainable:
                new = optimizer.update(name, weights[name], outcome.gradients.get(name), clip)
                new = round_for_storage(new, cpu.numerics, generator) if rounds else new
                weights[name] = new * masks[name] if name in masks else new
            optimizer.finish_step()
        yield FreeStep(outcome.loss, outcome.gradients, dict(weights))


def fetched_losses(cpu: CpuModel) -> list[tuple[int, Step, float]]:
    fetched = [(i, s, s.loss) for i, s in enumerate(cpu.trace.steps) if s.loss is not None]
    if not fetched:
        raise Unsupported("the target fetched no loss")
    return fetched


def judge_loss_curve(cpu: CpuModel) -> Verdict:
    """Compare losses with a free-running CPU's. Only losses, since healthy runs' weights drift."""
    verdict = Verdict()
    if not states.check_weight_names(verdict, cpu, "start", cpu.trace.built):
        return verdict
    steps = cpu.trace.steps
    exact = [step.loss for step in free_run(cpu, steps, None)]
    verdict.curves["CPU"] = [(step.number, float(loss)) for step, loss in zip(steps, exact)]
    gauges = {
        index: Gauge.measure(
            "forward", step.number, "loss", torch.tensor(loss, dtype=torch.float64), exact[index]
        )
        for index, step, loss in fetched_losses(cpu)
    }

    def run_twin(twin: int) -> None:
        for index, step in enumerate(free_run(cpu, steps, twin)):
            if index in gauges:
                gauges[index].widen(distance(step.loss, exact[index]))

    verdict.twins = settle(list(gauges.values()), run_twin, cpu.workload.smooth)
    tally(verdict, gauges.values())
    return verdict


def judge_losses_close(cpu: CpuModel, atol: float, rtol: float) -> Verdict:
    """The free-running losses against a CPU run in the same types, by a vendor's own tolerance."""
    verdict = Verdict()
    cpu_losses = [float(step.loss) for step in free_run(cpu, cpu.trace.steps, 0)]
    for index, step, loss in fetched_losses(cpu):
        size = abs(cpu_losses[index])
        error, limit = abs(loss - cpu_losses[index]) / size, atol / size + rtol
        verdict.judged += 1
        if error <= limit:
            verdict.closest = max(verdict.closest, error / limit)
        elif not verdict.findings:
            where = ("forward", step.number, "loss")
            verdict.findings.append(Finding.of("over_limit", where, error=error, limit=limit))
    return verdict
