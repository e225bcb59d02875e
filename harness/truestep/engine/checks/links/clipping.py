"""Whether a script clips its gradients at the right moment: whole, and no longer scaled."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

from truestep.engine.checks.links.record import Script
from truestep.engine.views import StepView
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.protocol.observed import Backward, Edit

_SMALLEST_THRESHOLD = 1e-3
"""A threshold that is below this once unscaled has not been multiplied by the loss scale."""


def judge_clipping(
    script: Script,
    verdict: Verdict,
    warnings: Verdict,
    passes: Mapping[int, Sequence[Backward]],
    view: StepView,
    peers: Sequence[StepView],
) -> None:
    own = passes[view.rank]
    for clip in _clips(view) if own else ():
        if clip.after < own[0].number:
            continue
        when, why = "", cause("clipped_while_incomplete")
        earlier = view.edits[: view.edits.index(clip)]
        is_unscaled = any(e.kind == "unscale" and e.after >= own[-1].number for e in earlier)
        scale = 1.0 if is_unscaled else own[-1].loss_scale
        factors = [e.factor for peer in peers for e in _clips(peer) if _is_same(e, clip)]
        if scale > 1 and clip.threshold / scale < _SMALLEST_THRESHOLD:
            when, why = f"while it is still scaled by {scale:g}", cause("clipped_while_scaled")
        elif any(b.number > clip.after and b.types.keys() & set(clip.names) for b in own):
            when = "before the step's last backward pass"
        elif len(factors) == len(peers) and not math.isclose(*_range(factors), rel_tol=0.01):
            when = "by another norm on each rank"
        how = "norm" if clip.kind == "clip_norm" else "value"
        if when:
            bites = clip.factor < 1 - 1e-3 or (how == "value" and scale > 1)
            where = ("combine", view.step.number, "the gradient")
            finding = Finding.of("clipped_early", where, when=when)
            script.add(verdict if bites else warnings, finding, clip.line, why, view.rank)
        else:
            verdict.note(f"gradients are clipped to a {how} of {clip.threshold:g}, at {clip.line}")


def _clips(view: StepView) -> list[Edit]:
    """The step's clippings of gradients. With no threshold, a script only asks for the norm."""
    found = (edit for edit in view.edits if edit.kind in ("clip_norm", "clip_value"))
    mine = (edit for edit in found if not view.step.held.keys().isdisjoint(edit.names))
    return [edit for edit in mine if math.isfinite(edit.threshold)]


def _is_same(one: Edit, other: Edit) -> bool:
    return (one.line, one.after, one.names) == (other.line, other.after, other.names)


def _range(values: Sequence[float]) -> tuple[float, float]:
    return min(values), max(values)
