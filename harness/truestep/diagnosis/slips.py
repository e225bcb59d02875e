"""Findings that point to a slip in the plugin, and not to a fault of the stack."""

from __future__ import annotations

from truestep.diagnosis.evidence import Evidence
from truestep.reference import states


def renamed(evidence: Evidence) -> str:
    def named(detail: str) -> list[str]:
        return [finding.tensor for finding in evidence.findings if finding.detail == detail]

    missing, extra = named("is missing"), named("is not in the model")
    if not (missing and extra):
        return ""
    right = max(missing, key=len)
    alike = [name for name in extra if set(right.split(".")) <= set(name.split("."))]
    example = f"{alike[0]!r} as {right!r}" if alike else f"{right!r}, for one"
    return f"the plugin renames tensors; give each by its name in the plain model: {example}"


def aliased(evidence: Evidence) -> str:
    """Every step shows the last one's weights, though the losses show that training went on."""
    cpu = evidence.cpu
    shown = [states.tensors(s.after, "weights") for s in cpu.trace.steps if s.after]
    if len(shown) < 2 or not all(name in state for state in shown for name in cpu.trainable):
        return ""
    start = states.tensors(cpu.trace.steps[0].before, "weights")
    moved = [name for name in cpu.trainable if not states.identical(shown[0][name], start[name])]
    if not moved or any(not states.identical(shown[0][n], shown[-1][n]) for n in moved):
        return ""
    return (
        "every step shows the same weights: if the plugin keeps state_dict() for later, that "
        "aliases live memory, so clone each tensor"
    )


def empty(evidence: Evidence) -> str:
    cpu = evidence.cpu
    shown = [states.tensors(s.after, "gradients") for s in cpu.trace.steps if s.after]
    if not (cpu.shows_gradients and shown):
        return ""
    if not any(shown):
        return "the plugin claims 'gradients' and shows none; keep them before they are cleared"
    if not any(tensor.any() for gradients in shown for tensor in gradients.values()):
        return (
            "every gradient is zero: if the plugin keeps .grad, that aliases live memory, so "
            "clone it before the stack clears it"
        )
    return ""
