"""A model's own backward pass against the derivative of its forward pass, on the CPU alone.

The rebuilt model repeats a wrong custom function or recompute, and so would agree with the target.
"""

from __future__ import annotations

import dataclasses

import torch

from truestep.engine.measure.floors import Gauge, distance, report, settle
from truestep.engine.oracles.functions import judge_functions
from truestep.engine.oracles.model import NUDGES, CpuModel
from truestep.engine.oracles.tape import Replay, Result
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.trace import Step


def judge_own_backward(verdict: Verdict, cpu: CpuModel, step: Step) -> None:
    """Judge the model's own backward pass on the step's first micro-batch, in float32."""
    weights, micro = (
        snapshots.tensors(step.before, "weights"),
        cpu.batch(step.batch).micro_batches()[0],
    )
    recording, given = cpu.own_tape(weights, micro)
    try:
        replay = Replay(recording, weights.__getitem__)
        exact = judge_functions(verdict, replay, step.number, NUDGES["fp32"], cpu.workload.smooth)
        if replay.tape.recomputes:
            _judge_recompute(verdict, cpu, step, replay, exact, given)
    except Unsupported as reason:
        line = f"the model's own backward pass is not held to its forward pass: {reason}"
        verdict.note(line)
        verdict.backward_not_judged.append(line)


def _judge_recompute(
    verdict: Verdict,
    cpu: CpuModel,
    step: Step,
    replay: Replay,
    exact: Result,
    given: dict[str, torch.Tensor],
) -> None:
    gauges = [
        Gauge.measure(
            "gradient", step.number, name, given.get(name, torch.zeros_like(right)), right
        )
        for name, right in exact.gradients.items()
    ]

    def run_twin(twin: int) -> None:
        noisy = replay.run(twin, NUDGES["fp32"]).gradients
        for gauge in gauges:
            gauge.widen(distance(noisy[gauge.name], exact.gradients[gauge.name]))

    if any(gauge.over for gauge in gauges):
        verdict.twins += settle(gauges, run_twin, cpu.workload.smooth)
    over = [gauge for gauge in gauges if gauge.over and not gauge.in_doubt]
    lost = [gauge.name for gauge in over if gauge.name not in given]
    if over and not lost and (functions := replay.tape.recomputed_functions):
        for name in functions:  # one of them, or the recompute around them
            finding = Finding.of("not_the_derivative", ("gradient", step.number, name))
            report(verdict, finding.because(cause("own_backward", function=name)))
        return
    why = cause("recompute_loses_gradients") if lost else cause("recompute_differs")
    for gauge in over:
        measured = gauge.finding()
        finding = Finding.of("unlike_its_forward", ("gradient", step.number, gauge.name))
        finding = dataclasses.replace(finding, error=measured.error, limit=measured.limit)
        report(verdict, finding.because(why))
