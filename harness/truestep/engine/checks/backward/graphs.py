"""A compiled graph against its uncompiled form, on the same inputs and incoming gradients."""

from __future__ import annotations

import dataclasses

from truestep.capture.pieces.piece import RESULT, Divergence, GraphCall
from truestep.engine.measure.floors import LEAST_FLOOR, MARGIN, Gauge, distance, settle, tally
from truestep.findings import Verdict
from truestep.findings.causes import cause
from truestep.findings.kinds import KINDS


def judge_graph(call: GraphCall, step: int) -> Verdict:
    """Both forms round, so the limit is how far two runs of the uncompiled one may be apart."""
    verdict, gauges = Verdict(), {}
    for name in {**call.uncompiled, **call.compiled}:
        right, found = call.uncompiled.get(name), call.compiled.get(name)
        if right is None or not right.isfinite().all():
            continue
        found = 0 * right if found is None or found.shape != right.shape else found
        is_result = name.startswith(RESULT)
        where = "forward" if is_result else "gradient", step, name
        gauges[name] = gauge = Gauge.measure(*where, found, right)
        gauge.widen(call.arithmetic.epsilon / 4 * gauge.size)

    def run_twin(number: int) -> None:
        for name, noisy in call.twin(number).items():
            if name in gauges and noisy.shape == call.uncompiled[name].shape:
                gauges[name].widen(distance(noisy, call.uncompiled[name]))

    every = list(gauges.values())
    if any(gauge.over for gauge in every):
        verdict.twins += settle(every, run_twin, call.is_smooth)
    tally(verdict, every)
    return verdict


def divergence(verdict: Verdict, call: GraphCall) -> Divergence:
    """A loss hides much, so the forward pass is searched even if only gradients are off."""
    limits = [finding.limit for finding in verdict.findings if finding.limit]
    least = MARGIN * max(LEAST_FLOOR, call.arithmetic.epsilon)
    return call.first_to_differ(max(least, min(limits, default=0)))


def explained(verdict: Verdict, call: GraphCall, node: str) -> Verdict:
    """The verdict with each finding placed: at the first node that differs, or by its weights."""
    forward = [finding for finding in verdict.findings if finding.stage == "forward"]
    # Gradients come in the order of the backward pass, so the first wrong one is nearest the fault.
    weights = [f.tensor for f in verdict.findings if not f.tensor.startswith((RESULT, "input "))]
    module = node or ("" if forward or not weights else _at_or_after(weights[0]))
    why = cause(
        "compiled_wrongly",
        graph=call.name,
        way="results" if forward or node else "gradients",
        when="; it came with a recompile" if call.is_recompile else "",
    )
    findings = [
        dataclasses.replace(
            finding,
            kind="unlike_uncompiled",
            detail=KINDS["unlike_uncompiled"],
            module=module,
            line=call.place.line,
        ).because(why)
        for finding in forward or verdict.findings
    ]
    return dataclasses.replace(verdict, findings=findings)


def _at_or_after(weight: str) -> str:
    return f"{weight.rpartition(':')[2].rpartition('.')[0] or 'the model'}, or what comes after it"
