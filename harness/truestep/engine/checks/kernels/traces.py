"""The operator check on the logs that a trace holds."""

from __future__ import annotations

import re
from pathlib import Path

from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.checks.kernels.script import repeat_script
from truestep.engine.oracles.model import CpuModel
from truestep.errors import Unsupported
from truestep.findings import Verdict
from truestep.protocol.requests import Done, WriteRepeats
from truestep.trace import Trace


def judge_operators(cpu: CpuModel) -> Verdict:
    verdict, trace = Verdict(), cpu.trace
    for step in trace.steps:
        own = judge_calls(trace.calls(step.number), step.number, trace.numerics)
        named = {finding.operator for finding in verdict.findings}
        own.findings = [finding for finding in own.findings if finding.operator not in named]
        verdict.absorb(own)
    if not verdict.judged:
        why = next(iter(verdict.operators_not_judged.values()), "torch's dispatcher saw none")
        raise Unsupported(f"no operator call could be judged, since {why}")
    return verdict


def write_repeats(request: WriteRepeats) -> Done:
    trace = Trace.read(request.trace)
    stems = [stem for step in trace.steps for stem in trace.calls(step.number)]
    for finding in request.findings:
        name = "repeat_" + re.sub(r"\W", "_", finding.operator.partition(".")[2])
        script = repeat_script(stems, finding, Path(request.folder, f"{name}.pt"), trace.numerics)
        Path(request.folder, f"{name}.py").write_text(script, encoding="utf-8")
    return Done()
