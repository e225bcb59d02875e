"""Asking the workers why a check failed. Only a failure that nobody expects is worth the time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Finding, in_order
from truestep.planning.scope import Scope
from truestep.running.client import TargetClient
from truestep.trace import Trace


def diagnosed(
    client: TargetClient,
    scope: Scope,
    trace: Trace,
    request: Mapping[str, Any],
    findings: Sequence[Finding],
) -> list[Finding]:
    """The findings, with a likely cause and a module on those of the first bad step and stage."""
    first, changes = in_order(findings)[0], {}
    with contextlib.suppress(Unsupported, WorkerError):  # the failure itself must still be told
        listed = [dataclasses.asdict(finding) for finding in findings]
        function = "truestep.diagnosis.explain:likely_cause"
        changes["hint"] = client.ask_reference(scope, function, findings=listed, **request)
        # A forward pass that is slightly off may show only in the gradients.
        in_forward = first.stage == "forward" or (first.stage == "gradient" and not changes["hint"])
        is_replay = request["check"].endswith(":judge_gradients")
        if in_forward and is_replay and scope.config.has("module_outputs"):
            where = {"folder": str(trace.folder), "number": first.step}
            client.call(scope, trace.spec, "truestep.diagnosis.modules:record_outputs", **where)
            function = "truestep.diagnosis.modules:first_to_differ"
            if found := client.ask_reference(scope, function, **where):
                changes = {"module": found["module"], "hint": changes["hint"] or found["cause"]}
    return [
        dataclasses.replace(finding, **changes)
        if (finding.step, finding.stage) == (first.step, first.stage) and not finding.hint
        else finding
        for finding in findings
    ]
