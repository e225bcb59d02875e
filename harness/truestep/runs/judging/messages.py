"""Findings as a person reads them."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from truestep.findings import STAGES, Finding, Verdict, in_order
from truestep.findings.recurrence import Recurrence
from truestep.results.storage.records import first_explained
from truestep.results.units import percent
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trace import Trace

_MOST_NAMED = 3


def describe_finding(finding: Finding) -> str:
    name = finding.tensor if finding.rank is None else f"{finding.tensor} on rank {finding.rank}"
    text = f"{name} {finding.detail}" if finding.detail else name
    if finding.error is not None:
        text += f", off by {percent(finding.error)}"
        text += f", limit {percent(finding.limit)}" if finding.limit else ""
    return text


def place(name: str, backend: Backend) -> str:
    """A configuration's name, with a stand-in's beside it."""
    return name if backend.hardware else f"{name} [{backend.name}]"


def describe_findings(
    verdict: Verdict,
    what: str,
    where: str,
    subject: Trace | RunSpec,
    broken_rules: Sequence[str] = (),
    recurrence: Recurrence | None = None,
) -> str:
    spec = subject.spec if isinstance(subject, Trace) else subject
    findings = in_order(verdict.findings)
    first = findings[0]
    group = [f for f in findings if (f.step, f.stage) == (first.step, first.stage)]
    step = f" at step {first.step}" if first.step else ""
    lines = [f"{STAGES[first.stage]}{step} on {where} ({spec.describe()})"]
    if what:
        lines.append(f"compared: {what}")
    total = verdict.compared.get(first.stage, 0)
    if total > 1:
        loss_matches = first.stage == "gradient" and "forward" in verdict.compared
        remark = "; the loss matches" if loss_matches and not verdict.loss_in_doubt else ""
        count = f"{len(group)} of {max(total, len(group))} tensors"
        lines.append(
            f"{count} {'is over its' if len(group) == 1 else 'are over their'} limit{remark}"
        )
    noise = "8-bit" if first.kind == "unlike_unquantised" else spec.precision
    origin = f" (from {noise} noise)" if first.limit and verdict.compared else ""
    lines.append(f"worst: {describe_finding(first)}{origin}")
    lines += [f"also: {describe_finding(finding)}" for finding in group[1:_MOST_NAMED]]
    if first.stage == "operator" and (others := group[_MOST_NAMED:]):
        names = f"also: {', '.join(finding.tensor for finding in others)}"
        lines += textwrap.wrap(names, 96, subsequent_indent="  ", break_long_words=False)
    if later := findings[len(group) :]:
        stages = ", ".join(dict.fromkeys(finding.stage for finding in later))
        lines.append(f"then: {len(later)} more ({stages}), first {describe_finding(later[0])}")
    if first.module and first.stage != "operator":
        lines.append(f"first module that differs: {first.module}")
    if recurrence:
        lines.append(f"repeats: {recurrence.describe()}")
    if explained := first_explained(findings):
        lines.append(f"likely cause: {explained.hint}")
    lines += [f"the diagnosis broke, which is a fault of truestep: {rule}" for rule in broken_rules]
    if isinstance(subject, Trace):
        lines.append(f"declared numerics: {subject.numerics.describe()}")
    return "\n  ".join(lines)
