"""The rows of one step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Mapping

from truestep.spec import RunSpec

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The rows of one step for all replicas, in the order [accumulation, replica, row]."""

    index: int
    inputs: Mapping[str, Tensor]
    spec: RunSpec

    def micro_batches(self, replica: int = 0) -> list[dict[str, Tensor]]:
        rows, replicas = self.spec.micro_batch, self.spec.replicas
        starts = [(turn * replicas + replica) * rows for turn in range(self.spec.accumulation)]
        return [
            {name: tensor[start : start + rows] for name, tensor in self.inputs.items()}
            for start in starts
        ]
