"""Asking the reference why a check failed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.errors import Unsupported, WorkerError
from truestep.findings import IN_THE_OPTIMIZER, Finding, in_order
from truestep.findings.causes import cause
from truestep.protocol.messages import Ask
from truestep.protocol.requests import Compare, Diagnose, Diagnosis, FindModule
from truestep.runs.judging.rebuilds import RecordRun, refined


def diagnosed(
    ask: Ask,
    comparison: Compare,
    findings: Sequence[Finding],
    outputs_at: Callable[[int], Path | None],
    wrong_calls: Callable[[Finding], Sequence[Finding]] = lambda first: (),
    record: RecordRun | None = None,
) -> tuple[list[Finding], tuple[str, ...]]:
    """The findings, with a likely cause and a module on those of the first bad step and stage;
    and what went wrong in the diagnosis itself.

    `outputs_at` gives a file with the modules' outputs at a step, where there can be one.
    `wrong_calls` gives what the operator check finds in the step of a finding.
    `record` makes further runs of the target, where there is one.
    """
    first, diagnosis = in_order(findings)[0], Diagnosis()
    if first.stage == "operator":
        return list(findings), ()
    try:
        if blamed := _by_a_kernel(findings, first, wrong_calls):
            return blamed, ()
        diagnosis = ask(Diagnose(comparison, tuple(findings)))
        is_a_step = comparison.check == "gradients"
        if diagnosis.wants_outputs and is_a_step and (file := outputs_at(first.step)):
            found = ask(FindModule(comparison.traces[0].folder, first.step, file))
            why = diagnosis.cause or found.cause
            diagnosis = dataclasses.replace(diagnosis, cause=why, module=found.module)
        if record:
            diagnosis = refined(ask, record, comparison, findings, diagnosis)
    except Unsupported:
        pass
    except WorkerError as error:  # the failure itself must still be told
        broken = (*diagnosis.broken_rules, str(error).partition("\n")[0])
        diagnosis = dataclasses.replace(diagnosis, broken_rules=broken)
    explained = [
        dataclasses.replace(finding.because(diagnosis.cause), module=diagnosis.module)
        if (finding.step, finding.stage) == (first.step, first.stage) and not finding.hint
        else finding
        for finding in findings
    ]
    return explained, diagnosis.broken_rules


def _by_a_kernel(
    findings: Sequence[Finding], first: Finding, wrong_calls: Callable[[Finding], Sequence[Finding]]
) -> list[Finding]:
    """The findings, blamed on a wrong operator call; empty if there is none.

    A call that is wrong on its own inputs is proof, where the other rules only fit numbers.
    """
    try:
        calls = wrong_calls(first)
    except Unsupported:
        return []
    # The optimizer runs after the gradients are made, so it cannot have spoilt them.
    is_update = first.stage in ("update", "optimizer")
    if not (calls := [call for call in calls if is_update or call.module != IN_THE_OPTIMIZER]):
        return []
    others = f"; so is that of {', '.join(call.operator for call in calls[1:])}" * (len(calls) > 1)
    kind = "wrong_quantisation" if calls[0].cause == "wrong_quantisation" else "wrong_kernel"
    why = cause(kind, operator=calls[0].operator, evidence=f" {calls[0].detail}{others}")
    if all(call.cause == "undeclared_tf32" for call in calls):
        why = cause("undeclared_tf32", where=f" in {', '.join(call.operator for call in calls)}")
    return [
        dataclasses.replace(finding.because(why), operator=calls[0].operator, call=calls[0].call)
        if (finding.step, finding.stage) == (first.step, first.stage)
        else finding
        for finding in findings
    ]
