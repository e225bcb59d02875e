"""The causes that the CPU can imitate, so that a known fault is held to its very numbers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Callable, Mapping

from truestep.errors import SetupError, unknown
from truestep.findings.causes import Cause, cause
from truestep.spec import RunSpec

_FREE_RUNNING = ("loss_curve", "losses_close", "band")
_CHECKS = {
    "gradients": ("gradients", "updates", *_FREE_RUNNING),
    "updates": ("updates", *_FREE_RUNNING),
    "buffers": ("buffers",),
}
"""The parts of a step in their order, each with the checks that a fault in it can change."""

DIVISORS: Mapping[str, Callable[[RunSpec], float]] = {
    "loss_scale": lambda spec: spec.first_loss_scale,
    "all_micro_batches": lambda spec: spec.accumulation * spec.replicas,
    "replicas": lambda spec: spec.replicas,
    "micro_batches": lambda spec: spec.accumulation,
}
"""The numbers by which a stack should divide exactly once."""


@dataclass(frozen=True)
class Imitation:
    """A fault that the CPU can be given, so that a known failure excuses that fault alone."""

    cause: str
    """The id by which known failures name the fault."""
    acts_on: str
    """The part of a step that the fault changes: "gradients", "updates" or "buffers"."""
    model: str = ""
    """A plugin's subclass of `ImitatingModel`, as `module:Class`."""
    words: str = ""
    """The likely cause as users read it. truestep's own imitations have theirs in `CAUSES`."""
    form: str = ""
    """Which of the ways in which the one fault can come out."""

    @property
    def name(self) -> str:
        return f"{self.cause}/{self.form}" if self.form else self.cause

    @property
    def checks(self) -> tuple[str, ...]:
        """The checks whose findings the fault can change."""
        return _CHECKS[self.acts_on]

    def cause_in(self, spec: RunSpec) -> Cause:
        if self.words:
            return Cause(self.cause, self.words)
        divisor = DIVISORS.get(self.cause.partition("_by_")[2])
        return cause(self.cause, count=divisor(spec) if divisor else 1)


BUILT_IN = (
    *(Imitation(f"not_divided_by_{name}", "gradients") for name in DIVISORS),
    *(Imitation(f"divided_twice_by_{name}", "gradients") for name in DIVISORS),
    Imitation("adam_ahead", "updates"),
    Imitation("buffers_updated_twice", "buffers"),
    Imitation("buffers_never_updated", "buffers"),
)
"""The imitations that `engine/oracles/imitations.py` carries out."""

# One table to a process, since requests and bundles hold only names, and never code.
_known = {imitation.name: imitation for imitation in BUILT_IN}


def vet(*imitations: Imitation) -> None:
    """Raise `SetupError` unless a plugin may add all of these imitations."""
    taken = dict(_known)
    for each in imitations:
        if not (re.fullmatch(r"[a-z][a-z0-9_]*", each.cause) and each.words):
            raise SetupError(f"imitation {each.name!r} needs a lower-case id, and its words")
        if not re.fullmatch(r"[\w.]+:\w+", each.model):
            raise SetupError(f"the model of {each.name} must be named as 'module:Class'")
        if each.acts_on not in _CHECKS:
            raise unknown("part of a step", each.acts_on, _CHECKS)
        if taken.setdefault(each.name, each) != each:
            raise SetupError(f"there is already an imitation named {each.name!r}; choose another")


def add(*imitations: Imitation) -> None:
    """Make vetted imitations known in this process. Adding one again does nothing."""
    _known.update({imitation.name: imitation for imitation in imitations})


def added() -> tuple[Imitation, ...]:
    """The imitations of plugins, which the reference must be told of."""
    return tuple(imitation for imitation in _known.values() if imitation.model)


def known() -> list[Imitation]:
    """All imitations, in the order in which they act within a step."""
    return sorted(_known.values(), key=lambda imitation: list(_CHECKS).index(imitation.acts_on))


STATE_STAGES = ("start", "save", "load", "activity")
"""No CPU run enters these. Each of their findings is diagnosed by itself."""
