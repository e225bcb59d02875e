"""Holding what a script writes against the weights that it has trained."""

from __future__ import annotations

from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models


class SavedFiles:
    def __init__(self, journal: Journal, models: Models) -> None:
        self._journal, self._models = journal, models

    def note_start(self) -> None:
        """Called as training begins, and again when an optimizer gets other weights."""

    def note_evaluation(self) -> None:
        """The script calls a trained model without gradients."""
