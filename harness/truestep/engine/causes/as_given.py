"""Whether a failure lies between the model as its user gave it and its plain form."""

from __future__ import annotations

import dataclasses
import json
import statistics

import torch
from torch import Tensor

from truestep.engine.causes.evidence import Evidence, relative_error
from truestep.engine.checks.catalog import CHECKS
from truestep.engine.checks.steps import clip_shown, shown_gradients
from truestep.engine.oracles.model import CpuModel, StepOutcome
from truestep.engine.oracles.tape import Replay
from truestep.engine.readers import snapshots
from truestep.findings import Finding
from truestep.findings.causes import Cause, cause
from truestep.workloads.own import OwnWorkload

_PARTS = {
    "fused_attention_differs": ("attention", "attention_kernel"),
    "grouped_experts_differ": ("experts",),
    "recompute_differs": ("recompute",),
}


def unlike_its_plain_form(evidence: Evidence) -> Cause | None:
    """Blame a part of the model if the CPU gives the target's result with that part as given."""
    cpu, step = evidence.cpu, evidence.step
    if not isinstance(cpu.workload, OwnWorkload) or cpu.spec.dropout or cpu.trace.workload.obstacle:
        return None
    findings = evidence.first("gradient") or evidence.first()
    for why, parts in _PARTS.items():
        if explains(evidence, _keeping(cpu, parts).replay_step(step)):
            is_lost = any(f.kind == "missing" for f in findings) and "recompute" in parts
            return cause("recompute_loses_gradients" if is_lost else why)
    return None


def own_backward_not_run(evidence: Evidence) -> Cause | None:
    """The cause if the target gives the forward pass's derivative, ignoring custom functions."""
    cpu, step = evidence.cpu, evidence.step
    if not isinstance(cpu.workload, OwnWorkload) or cpu.spec.dropout or cpu.trace.workload.obstacle:
        return None
    weights, batch = snapshots.tensors(step.before, "weights"), cpu.batch(step.batch)
    findings = evidence.first("gradient")
    # Only a replay shows whether the model has such a function.
    if not (findings and evidence.exact.gradients and cpu.has_own_backward):
        return None
    names: dict[str, None] = {}

    def one_pass(replica: int, turn: int, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
        recording, _ = cpu.own_tape(weights, batch.micro_batches(replica)[turn])
        names.update(dict.fromkeys(span.name for span in recording.tape.spans))
        result = Replay(recording, weights.__getitem__).run()
        return result.roots[0], {name: g * weight for name, g in result.gradients.items()}

    outcome = cpu.combined(one_pass, cpu.shares(batch), None, 1.0, cpu.weight_masks(step.number))
    if names and all(_is_explained(evidence, finding, outcome) for finding in findings):
        return cause("own_backward_not_run", function=" or ".join(names))
    return None


def passes_as_given(evidence: Evidence) -> Cause | None:
    """The cause if a check of losses or buffers finds nothing once one part is left as given."""
    cpu = evidence.cpu
    for why, parts in _PARTS.items() if isinstance(cpu.workload, OwnWorkload) else ():
        if not CHECKS[evidence.check](_keeping(cpu, parts), **evidence.settings).findings:
            return cause(why)
    return None


def _keeping(cpu: CpuModel, parts: tuple[str, ...]) -> CpuModel:
    info = cpu.trace.workload
    found = json.loads(info.arguments)
    arguments = json.dumps({**found, "kept": [*found.get("kept", ()), *parts]})
    trace = dataclasses.replace(cpu.trace, workload=dataclasses.replace(info, arguments=arguments))
    return CpuModel(trace)


def explains(evidence: Evidence, outcome: StepOutcome) -> bool:
    """Whether the target's result is `outcome`, for most of the findings."""
    findings = evidence.first("gradient") or evidence.first()
    return statistics.mean(_is_explained(evidence, f, outcome) for f in findings) > 0.75


def _is_explained(evidence: Evidence, finding: Finding, outcome: StepOutcome) -> bool:
    if finding.kind == "missing":
        return finding.tensor not in outcome.gradients
    if not (finding.limit and finding.error):
        return False
    if finding.stage == "forward":
        error = relative_error(torch.tensor(evidence.step.loss, dtype=torch.float64), outcome.loss)
    else:
        shown = shown_gradients(evidence.cpu, evidence.step)[0][finding.tensor]
        given = outcome.gradients.get(finding.tensor, torch.zeros_like(shown))
        error = relative_error(shown, given * clip_shown(evidence.cpu, outcome))
    return error <= min(finding.limit, finding.error / 2)
