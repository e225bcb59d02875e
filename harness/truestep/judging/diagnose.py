"""Asking the reference why a check failed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Finding, in_order
from truestep.protocol.messages import Ask
from truestep.protocol.requests import Compare, Diagnose, Diagnosis, FindModule


def diagnosed(
    ask: Ask,
    comparison: Compare,
    findings: Sequence[Finding],
    outputs_at: Callable[[int], Path | None],
) -> tuple[list[Finding], tuple[str, ...]]:
    """The findings, with a likely cause and a module on those of the first bad step and stage;
    and what went wrong in the diagnosis itself.

    `outputs_at` gives a file with the modules' outputs at a step, where there can be one.
    """
    first, diagnosis = in_order(findings)[0], Diagnosis()
    try:
        diagnosis = ask(Diagnose(comparison, tuple(findings)))
        if diagnosis.wants_outputs and (file := outputs_at(first.step)):
            found = ask(FindModule(comparison.traces[0].folder, first.step, file))
            why = diagnosis.cause or found.cause
            diagnosis = dataclasses.replace(diagnosis, cause=why, module=found.module)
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
