"""What the recorder notes of a script's saves, and of its averaged copies of the weights."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SavedFile:
    """One file of tensors that the script has written."""

    steps: int


@dataclass(frozen=True)
class Average:
    """A copy of trained weights between two steps."""
