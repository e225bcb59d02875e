"""A model's own backward pass against the derivative of its forward pass, on the CPU alone.

The rebuilt model repeats a wrong custom function or recompute, and so would agree with the target.
"""

from __future__ import annotations

import contextlib
import sys

from truestep.capture.lines import nearest_line
from truestep.capture.pieces.context import Host
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.patches import following
from truestep.capture.pieces.piece import Place
from truestep.capture.tape.places import Whereabouts
from truestep.capture.tape.recorder import names_in
from truestep.engine.checks.backward.invariants import judge_lost
from truestep.engine.checks.backward.judge import PieceJudge
from truestep.engine.measure.floors import report
from truestep.engine.oracles.model import CpuModel
from truestep.engine.oracles.unquantised import Unquantised
from truestep.engine.readers import snapshots
from truestep.findings import Verdict
from truestep.findings.causes import cause
from truestep.trace import Step


def judge_own_backward(verdict: Verdict, cpu: CpuModel, step: Step) -> None:
    """Judge the pieces of the model's own pass on the step's first micro-batch, in float32."""
    weights, judge = (
        snapshots.tensors(step.before, "weights"),
        PieceJudge(sys.maxsize, step.number.__int__),
    )
    with cpu.in_float32(weights, cpu.batch(step.batch).micro_batches()[0]) as (model, inputs):
        where, name_of = Whereabouts(model), names_in(model)
        host = Host(
            judge,
            name_of,
            lambda: Place(where.module(), nearest_line()),
            sys.maxsize,
            judges_operators=False,  # the rebuilt model covers those
        )
        follower, owed = Follower(host), {}
        for _ in range(2):  # the second pass is for calls that stood out in the first
            # Without its rounding, a quantised product's backward pass is an exact derivative.
            with Unquantised() if cpu.quantises else contextlib.nullcontext(), following(follower):
                loss = model(inputs)
                behind = follower.flow.behind([loss])
                if loss.requires_grad:
                    loss.backward()
            if not (owed := follower.end_pass()):
                break
        trained = {name for name, weight in model.named_parameters() if weight.grad is not None}
    found = judge.take()
    lost = judge_lost(follower.flow.lost(behind, trained), trained, step.number)
    # A suite has no warnings, so a function that differs on purpose needs a known failure.
    sure = [finding for finding, may_be_meant in lost if not may_be_meant]
    for finding in (*found.verdict.findings, *found.warnings.findings, *sure):
        is_passed_on = finding.cause == "passes_gradient_through"
        own = cause("own_backward", function=finding.tensor) if is_passed_on else None
        report(verdict, finding.because(own))
    for line in found.verdict.notes:
        verdict.note(line)
    for name, why in {**dict.fromkeys(owed, "it has too many forms"), **found.gaps}.items():
        verdict.note(line := f"the backward pass of {name} is not judged, since {why}")
        verdict.backward_not_judged.append(line)
