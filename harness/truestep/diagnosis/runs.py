"""Why two runs of one target differ, and whose mask is in force."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor

from truestep.diagnosis.evidence import Evidence
from truestep.reference import states
from truestep.tensorfile import TensorFile
from truestep.trace import Trace


def what_sets_them_apart(evidence: Evidence) -> str | None:
    """The difference begins where one run did something that the other did not."""
    ours, theirs = (model.trace for model in evidence.models)
    draws, previous = ours.spec.dropout > 0, evidence.number - 1
    in_forward = evidence.stage == "forward"
    if any(c.before.step == previous for c in ours.checkpoints) and not theirs.checkpoints:
        if draws and in_forward:
            return "it begins right after the save, which so consumes random numbers"
        return "it begins right after the save"
    if any(e.state.step == previous for e in ours.evaluations):
        return "it begins right after an evaluation, which so disturbs the training"
    if ours.resumed_from:
        is_first = draws and in_forward and previous == ours.start.step
        return "the weights came back, so the random state did not" if is_first else None
    if draws and ours.spec.recompute != theirs.spec.recompute and evidence.stage == "gradient":
        return "the loss is the same, so recompute draws a new dropout mask"
    if ours.steps[0].after is None and theirs.steps[0].after is not None:
        return "only the unobserved run differs: a race, or a copy that reading sets off"
    return None


def _given(trace: Trace) -> Mapping[str, Tensor]:
    return TensorFile.open(trace.given_file).section("masks")


def whose_mask(evidence: Evidence) -> str | None:
    trace, name = evidence.cpu.trace, evidence.findings[0].tensor
    shown, own = states.tensors(evidence.step.after, "masks").get(name), _given(trace)
    if trace.resumed_from and shown is not None:
        saved = _given(Trace.read(trace.resumed_from))
        if name in saved and states.identical(shown, saved[name]):
            is_momentum = evidence.models[1].spec.sparsity is None
            return "the checkpoint's mask has replaced the run's own" if is_momentum else None
        if name in own and not (shown & ~own[name]).any():
            return "the run keeps its own mask, and the checkpoint's is not restored"
    if evidence.models[1].spec.sparsity is None:
        return None
    mask = _given(evidence.models[1].trace)[name]
    later = [step.after for step in trace.steps if step.number >= evidence.number]
    leaks = [bool(states.tensors(state, "weights")[name][~mask].any()) for state in later]
    if len(leaks) > 1 and leaks[0] and not any(leaks[1:]):
        return "the mask takes effect one step late"
    if all(leaks) and (shown is None or shown.all()):
        return "no mask is in force"
    return "the mask is there, and updates pass it by" if all(leaks) else None
