"""Why two runs of one target differ, and whose mask is in force."""

from __future__ import annotations

from truestep.engine.causes.evidence import Evidence
from truestep.engine.measure.exact import identical
from truestep.engine.readers import snapshots
from truestep.findings.causes import Cause, cause
from truestep.trace import Trace


def what_sets_them_apart(evidence: Evidence) -> Cause | None:
    """The cause if the difference begins where one run did something that the other did not."""
    ours, theirs = (model.trace for model in evidence.models)
    draws, previous = ours.spec.dropout > 0, evidence.number - 1
    in_forward = evidence.stage == "forward"
    if any(c.before.step == previous for c in ours.checkpoints) and not theirs.checkpoints:
        if draws and in_forward:
            return cause("save_draws")
        return cause("after_save")
    if any(e.state.step == previous for e in ours.evaluations):
        return cause("evaluation_disturbs")
    if ours.resumed_from:
        is_first = draws and in_forward and previous == ours.start.step
        return cause("random_state_lost") if is_first else None
    if draws and ours.spec.recompute != theirs.spec.recompute:
        if evidence.stage == "gradient":
            return cause("recompute_draws_again", sign="the loss is the same")
        # What one micro-batch's backward draws shifts the masks of the next.
        if in_forward and ours.spec.accumulation > 1 and previous == ours.start.step:
            return cause("recompute_draws_again", sign="the runs part within their first step")
    if ours.steps[0].after is None and theirs.steps[0].after is not None:
        return cause("only_unobserved")
    return None


def whose_mask(evidence: Evidence) -> Cause | None:
    trace, name = evidence.cpu.trace, evidence.findings[0].tensor
    shown, own = (
        snapshots.tensors(evidence.step.after, "masks").get(name),
        snapshots.given(trace, "masks"),
    )
    if trace.resumed_from and shown is not None:
        saved = snapshots.given(Trace.read(trace.resumed_from), "masks")
        if name in saved and identical(shown, saved[name]):
            is_momentum = evidence.models[1].spec.sparsity is None
            return cause("saved_mask_wins") if is_momentum else None
        if name in own and not (shown & ~own[name]).any():
            return cause("mask_not_restored")
    if evidence.models[1].spec.sparsity is None:
        return None
    if (mask := snapshots.given(evidence.models[1].trace, "masks").get(name)) is None:
        return None
    later = [step.after for step in trace.steps if step.number >= evidence.number]
    leaks = [bool(snapshots.tensors(state, "weights")[name][~mask].any()) for state in later]
    if len(leaks) > 1 and leaks[0] and not any(leaks[1:]):
        return cause("mask_late")
    if all(leaks) and (shown is None or shown.all()):
        return cause("no_mask")
    return cause("mask_bypassed") if all(leaks) else None
