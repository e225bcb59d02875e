"""Findings that point to a slip in the plugin, and not to a fault of the stack."""

from __future__ import annotations

from truestep.engine.causes.evidence import Evidence
from truestep.engine.measure.exact import identical
from truestep.engine.readers import snapshots
from truestep.findings.causes import Cause, cause


def renamed(evidence: Evidence) -> Cause | None:
    def named(kind: str) -> list[str]:
        return [finding.tensor for finding in evidence.findings if finding.kind == kind]

    missing, extra = named("missing"), named("extra")
    if not (missing and extra):
        return None
    right = max(missing, key=len)
    alike = [name for name in extra if set(right.split(".")) <= set(name.split("."))]
    example = f"{alike[0]!r} as {right!r}" if alike else f"{right!r}, for one"
    return cause("renamed", example=example)


def aliased(evidence: Evidence) -> Cause | None:
    """The cause if every step shows the last one's weights, though the losses show training."""
    if all((f.stage, f.kind) == ("load", "not_its_master") for f in evidence.first()):
        return None  # these two were read at one moment, before any step
    cpu = evidence.cpu
    shown = [snapshots.tensors(s.after, "weights") for s in cpu.trace.steps if s.after]
    if len(shown) < 2 or not all(name in state for state in shown for name in cpu.trainable):
        return None
    start = snapshots.tensors(cpu.trace.steps[0].before, "weights")
    moved = [name for name in cpu.trainable if not identical(shown[0][name], start[name])]
    if not moved or any(not identical(shown[0][n], shown[-1][n]) for n in moved):
        return None
    return cause("weights_aliased")


def empty(evidence: Evidence) -> Cause | None:
    cpu = evidence.cpu
    shown = [snapshots.tensors(s.after, "gradients") for s in cpu.trace.steps if s.after]
    if not (cpu.shows_gradients and shown):
        return None
    if not any(shown):
        return cause("gradients_not_shown")
    if not any(tensor.any() for gradients in shown for tensor in gradients.values()):
        return cause("gradients_aliased")
    return None
