"""The first module whose output differs from the CPU's."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from truestep.capture.outputs import watching
from truestep.engine.causes.evidence import labelled
from truestep.engine.measure.exact import identical
from truestep.engine.measure.floors import Gauge, distance, settle
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers import snapshots
from truestep.engine.views import Tensors
from truestep.findings.causes import cause
from truestep.protocol.requests import Diagnosis
from truestep.toolkit import DTYPES
from truestep.trainer import Batch


def first_to_differ(cpu: CpuModel, number: int, shown: Tensors, last: bool = False) -> Diagnosis:
    """`shown` are the first outputs of the target's modules at that step.

    With `last` they are the last of the run, which ends with that step or an evaluation after it.
    """
    evaluation = cpu.trace.evaluations[-1] if last and cpu.trace.evaluations else None
    if evaluation:
        weights, index = snapshots.tensors(evaluation.state, "weights"), evaluation.batch
    else:
        (step,) = cpu.trace.only([number]).steps
        weights, index = snapshots.tensors(step.before, "weights"), step.batch
    spec = dataclasses.replace(cpu.spec, accumulation=1, replicas=1)
    batch = Batch(index, cpu.batch(index).micro_batches()[-1 if last else 0], spec)

    def outputs(twin: int | None) -> dict[str, Tensor]:
        with watching(cpu.skeleton(twin), last) as found:
            cpu.replay(weights, batch, twin=twin, training=not evaluation)
        return found

    exact = outputs(None)
    gauges = [
        Gauge.measure("forward", number, name, shown[name], right)
        for name, right in exact.items()
        if name in shown and shown[name].shape == right.shape and torch.isfinite(right).all()
    ]

    def run_twin(twin: int) -> None:
        noisy = outputs(twin)
        for gauge in gauges:
            gauge.widen(distance(noisy[gauge.name], exact[gauge.name]))

    settle(gauges, run_twin, cpu.workload.smooth)
    modules = tuple((gauge.name, labelled(cpu.exact, gauge.name)) for gauge in gauges)
    if (name := next((g.name for g in gauges if g.over and not g.in_doubt), None)) is None:
        return Diagnosis(modules=modules)
    why = cause("forward_in_module", module=labelled(cpu.exact, name))
    for narrow in ("fp16", "bf16") if cpu.numerics.compute == "fp32" else ():
        if identical(shown[name], shown[name].to(DTYPES[narrow])):
            why = cause("output_narrowed", module=labelled(cpu.exact, name), narrow=narrow)
    return Diagnosis(why, name, modules=modules)
