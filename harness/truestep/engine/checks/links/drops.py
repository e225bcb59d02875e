"""Telling a batch that a script drops on purpose from gradients that it clears too soon."""

from __future__ import annotations

import math
from typing import Sequence

from truestep.engine.views import RankRecord, StepView
from truestep.protocol.observed import Backward, Edit


def is_dropped_on_purpose(view: StepView, dropped: Backward, kept: Sequence[Backward]) -> bool:
    """Whether the script means to drop this pass.

    The step must be a whole one without it. A fault leaves a part of one, and in every step.
    """
    between = _clears(view, dropped.number, kept[0].number) if kept else []
    if not between or _were_all_to_count(view, kept):
        return False
    others = _of_its_optimizer(view, view.neighbours)
    whole = _whole_steps(others, len(kept))
    # `if i % 4 == 0` gives a first step of one pass, so only a later one shows what is usual.
    if any(other.previous or other.step.number > len(view.neighbours) for other in whole):
        return True
    clips = (edit for edit in view.edits if edit.kind == "clip_norm")
    has_looked = any(dropped.number <= edit.after < kept[0].number for edit in clips)
    usual = {edit.line for other in others for edit in _opening_clears(other)}
    has_own_line = bool(usual) and usual.isdisjoint(edit.line for edit in between)
    is_regular = len(others) > 1 and len({len(other.passes) for other in others}) == 1
    return (has_own_line or has_looked) and not is_regular


def is_as_whole_as_at_first(
    view: StepView, kept: Sequence[Backward], first: RankRecord | None
) -> bool:
    """Whether a guarded job's step keeps as many passes as a whole step of its first look.

    In a long job, the two steps of a look may well both drop a batch on purpose.
    """
    if first is None or _were_all_to_count(view, kept):
        return False
    whole = _whole_steps(_of_its_optimizer(view, first.views), len(kept))
    return any(other.previous for other in whole)


def _of_its_optimizer(view: StepView, steps: Sequence[StepView]) -> list[StepView]:
    return [other for other in steps if other.step.optimizer == view.step.optimizer]


def _whole_steps(steps: Sequence[StepView], passes: int) -> list[StepView]:
    """Those that have so many passes, and drop none."""
    return [other for other in steps if len(other.passes) == passes and not _drops(other)]


def _were_all_to_count(view: StepView, kept: Sequence[Backward]) -> bool:
    """Whether the loss is divided by all of the step's passes."""
    return math.isclose(view.weight_of(kept) * len(view.passes), len(kept), rel_tol=0.02)


def _clears(view: StepView, first: int, last: int) -> list[Edit]:
    """The clearings of gradients between the backward passes of these numbers."""
    return [edit for edit in view.edits if edit.kind == "clear" and first <= edit.after < last]


def _opening_clears(view: StepView) -> list[Edit]:
    return _clears(view, 0, view.passes[0].number) if view.passes else []


def _drops(view: StepView) -> bool:
    passes = view.passes
    return bool(passes and _clears(view, passes[0].number, passes[-1].number))
