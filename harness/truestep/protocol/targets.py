"""What the recorder writes of a loss's targets."""

from __future__ import annotations

from dataclasses import dataclass

from truestep.findings.rows import TargetRow


@dataclass(frozen=True)
class TermTargets:
    """The targets of one term of a loss, in one backward pass."""

    line: str
    positions: int
    counted: int
    shift: int | None = None
    matches: int = 0
    """How many targets bear the shift out."""
    padding: int = 0
    """How many of the counted targets are padding."""
    ends: int | None = None
    """How many of them end a text. None if the token for that is not known."""
    ignored_ends: int = 0
    """How many texts are trained up to their end, which is an input but no target."""
    row: TargetRow | None = None


@dataclass(frozen=True)
class Oddity:
    """A call in a loss that squashes probabilities, or pairs every row with every other."""

    line: str
    squashes: tuple[str, ...] = ()
    """`softmax` or `sigmoid`: the one that made the probabilities, and the one that takes them."""
    shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class LossTargets:
    """What one backward pass aims at."""

    terms: tuple[TermTargets, ...] = ()
    oddities: tuple[Oddity, ...] = ()
    ignores_labels: bool = False
    """Whether a term ignores all its labels."""
    multiplies_by_zero: bool = False
    """Whether a term is multiplied by nothing but zeros."""
