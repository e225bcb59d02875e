"""The causes that the CPU can imitate, so that a known fault is held to its very numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Mapping

from truestep.findings.causes import Cause, cause
from truestep.spec import RunSpec

_FREE_RUNNING = ("loss_curve", "losses_close", "band")
_GRADIENTS, _UPDATES = ("gradients", "updates", *_FREE_RUNNING), ("updates", *_FREE_RUNNING)

DIVISORS: Mapping[str, Callable[[RunSpec], float]] = {
    "loss_scale": lambda spec: spec.first_loss_scale,
    "all_micro_batches": lambda spec: spec.accumulation * spec.replicas,
    "replicas": lambda spec: spec.replicas,
    "micro_batches": lambda spec: spec.accumulation,
}
"""The numbers by which a stack should divide exactly once."""


@dataclass(frozen=True)
class Imitation:
    cause: str
    checks: tuple[str, ...]
    """Those whose findings it can change."""
    form: str = ""
    """Which of the ways in which the one fault can come out."""

    @property
    def name(self) -> str:
        return f"{self.cause}/{self.form}" if self.form else self.cause

    def cause_in(self, spec: RunSpec) -> Cause:
        divisor = DIVISORS.get(self.cause.partition("_by_")[2])
        return cause(self.cause, count=divisor(spec) if divisor else 1, change=0.5)


IMITATIONS = (
    *(Imitation(f"not_divided_by_{name}", _GRADIENTS) for name in DIVISORS),
    *(Imitation(f"divided_twice_by_{name}", _GRADIENTS) for name in DIVISORS),
    Imitation("unscaled_by_new_scale", _GRADIENTS),
    Imitation("clipped_by_first_stage", _GRADIENTS),
    Imitation("clipped_by_first_stage", _GRADIENTS, "smaller"),
    Imitation("adam_ahead", _UPDATES),
    Imitation("groups_lost_at_resume", _UPDATES),
    Imitation("step_count_shared", _UPDATES),
    Imitation("step_count_shared", _UPDATES, "by_groups"),
    Imitation("buffers_updated_twice", ("buffers",)),
    Imitation("buffers_never_updated", ("buffers",)),
)
"""In the order in which they act within a step. `reference/imitations.py` carries them out."""
IMITATED = frozenset(imitation.cause for imitation in IMITATIONS)

STATE_STAGES = ("start", "save", "load", "activity")
"""No CPU run enters these. Each of their findings is diagnosed by itself."""
