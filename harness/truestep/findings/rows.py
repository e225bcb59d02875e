"""One row of a batch with its targets, as the verdict and the report show it."""

from __future__ import annotations

from dataclasses import dataclass

TRAINED, END, IGNORED, PADDING, TRAINED_PADDING = "#", "$", ".", "_", "!"
MARKS = {
    TRAINED: "has a target",
    END: "predicts the text's end",
    IGNORED: "has no target",
    PADDING: "is padding",
    TRAINED_PADDING: "is padding with a target",
}
"""What a position of a row may be."""


@dataclass(frozen=True)
class TargetRow:
    """It holds no token unless the user has asked for them."""

    marks: str
    """One of `MARKS` for each position. Of a very long row, only the start is kept."""
    length: int
    shift: int | None = None
    """How many places on each target lies among the inputs, if it is one of them."""
    inputs: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()
    """The ids, with `--show-tokens`. A position without a target has -1."""
    share: float = 0.0
    """The share of the positions that have a target, in all the rows that were watched."""

    @property
    def legend(self) -> dict[str, str]:
        return {mark: words for mark, words in MARKS.items() if mark in self.marks}

    @property
    def caption(self) -> str:
        said = f"{self.share:.0%} of the positions have a target"
        return said if self.shift is None else f"{said}, which is {place_in_words(self.shift)}"


def place_in_words(shift: int) -> str:
    near = {-1: "the token before", 0: "the token at that position", 1: "the next token"}
    return near.get(shift, f"the token {shift} places on")
