"""The operator check on the logs that a trace holds."""

from __future__ import annotations

from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers.snapshots import call_logs
from truestep.errors import Unsupported
from truestep.findings import Verdict


def judge_operators(cpu: CpuModel) -> Verdict:
    verdict, trace = Verdict(), cpu.trace
    for step in trace.steps:
        own = judge_calls(call_logs(trace.calls(step.number)), step.number, trace.numerics)
        named = {finding.operator for finding in verdict.findings}
        own.findings = [finding for finding in own.findings if finding.operator not in named]
        verdict.absorb(own)
    if not verdict.judged:
        why = next(iter(verdict.operators_not_judged.values()), "torch's dispatcher saw none")
        raise Unsupported(f"no operator call could be judged, since {why}")
    return verdict
