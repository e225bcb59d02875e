"""A guarded job along its steps, as data for the verdict's lines and the report's picture."""

from __future__ import annotations

from dataclasses import dataclass

REASONS = {
    "start": "the first steps",
    "turn": "its turn",
    "evaluation": "an evaluation",
    "save": "a save",
    "load": "a load",
    "recompile": "a recompile",
    "epoch": "a new epoch",
    "weights": "another set of trained weights",
    "modes": "other modes",
    "order": "another order of calls",
    "shape": "a new shape",
    "rate": "a jump in the rate",
    "spike": "a spike in the loss or the gradient",
    "doubt": "a doubt from the last look",
}
"""Why `guard` takes a look, by id."""


@dataclass(frozen=True)
class Looked:
    """One look. In a long run it stands for several that followed each other and ended alike."""

    first: int
    last: int
    reasons: tuple[str, ...] = ()
    judged: tuple[str, ...] = ()
    """The links that it judged."""
    failed: tuple[str, ...] = ()
    warned: tuple[str, ...] = ()
    looks: int = 1


@dataclass(frozen=True)
class Timeline:
    job: str = ""
    """The command of the process that trains."""
    steps: int = 0
    steps_judged: int = 0
    looks: tuple[Looked, ...] = ()
    losses: tuple[tuple[int, float], ...] = ()
    """Steps and the mean loss since the point before. Losses that are not finite are left out."""
    rates: tuple[tuple[int, float], ...] = ()
    """Steps and the highest rate of any group."""
    spent: float = 0.0
    """The share of the job's time that guarding took, after the first steps."""
    unguarded_from: int | None = None
    why_unguarded: str = ""
