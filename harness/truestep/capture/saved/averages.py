"""Finding a script's averaged copies of its weights, and sampling them between steps."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from truestep.capture.script.models import Models
from truestep.protocol.saved import Average


class Averages:
    def __init__(self, models: Models) -> None:
        self._models = models

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        """An operator outside any model writes to these tensors."""

    def take(self) -> tuple[tuple[Average, ...], dict[str, Tensor]]:
        """The copies as they stand between two steps. The tensors' keys begin with `average/`."""
        return (), {}
