"""What a model's predictions did when some of its tokens were changed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from truestep.findings import Finding
from truestep.findings.causes import cause
from truestep.findings.sights import Sight
from truestep.protocol.messages import JobRequest

LATER, DOCUMENTS, PADDING, ROWS = "later", "documents", "padding", "rows"
"""The questions: whether a prediction moves with later tokens, other documents, and so on."""
_KINDS = {
    LATER: "sees_later",
    DOCUMENTS: "sees_documents",
    PADDING: "sees_padding",
    ROWS: "sees_rows",
}
_CAUSES = {
    LATER: "open_to_later",
    DOCUMENTS: "open_to_documents",
    PADDING: "open_to_padding",
    ROWS: "open_to_rows",
}
WORDS = {
    LATER: "later tokens",
    DOCUMENTS: "other documents",
    PADDING: "padding",
    ROWS: "other rows",
}


@dataclass(frozen=True)
class TokenLeak:
    """A prediction that moved with tokens that it should not see."""

    question: str
    row: int
    position: int
    moved: float
    """By how much, relative to its norm."""
    module: str
    """The first module in which that position moved by more than rounding."""
    sees_its_target: bool = False
    is_unshifted: bool = False
    """Whether that target is the token at its own position."""
    is_in_doubt: bool = False
    """Whether it may be meant, as by the model's own mask or by an autoencoder."""
    excuse: str = ""
    """What else explains it, in words."""

    @property
    def is_failure(self) -> bool:
        is_grave = self.sees_its_target or self.question == DOCUMENTS
        return is_grave and not (self.is_in_doubt or self.excuse)

    @property
    def note(self) -> str:
        where = self.module or "the model"
        why = f", where {self.excuse}" if self.excuse else ""
        return f"predictions move with {WORDS[self.question]} in {where}{why}"

    def finding(self, model: str) -> Finding:
        kind = "sees_its_target" if self.sees_its_target else _KINDS[self.question]
        figures = {"row": self.row, "position": self.position, "moved": 100 * self.moved}
        found = Finding.of(kind, ("objective", 0, model), **figures)  # type: ignore[arg-type]
        found = dataclasses.replace(found, module=self.module or model)
        why = "not_shifted" if self.is_unshifted else _CAUSES[self.question]
        return found.because(cause(why))


@dataclass(frozen=True)
class Influence:
    """The probe of one call of a model."""

    model: str = ""
    line: str = ""
    asked: tuple[str, ...] = ()
    predictions: int = 0
    """How many had to stay as they were."""
    leaks: tuple[TokenLeak, ...] = ()
    obstacle: str = ""
    """Why a model that takes tokens could not be probed."""
    passes: int = 0
    row: int = 0
    sights: tuple[Sight, ...] = ()
    """What each pass showed of that row."""


@dataclass(frozen=True)
class ProbeInfluence(JobRequest[Influence]):
    """Probe the workload's model as the trainer evaluates it."""
