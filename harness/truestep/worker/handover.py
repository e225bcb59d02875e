"""Turning a stack's checkpoint into a plain one, from which another stack can go on."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

import torch

from truestep.worker.serve import Rank
from truestep.worker.session import Session


def convert(this: Rank, job: Mapping[str, Any], checkpoint: str, file: str) -> None:
    with Session.prepare(this, job, observed=False).trainer() as trainer:
        state = trainer.plain_weights(Path(checkpoint))
        if this.rank == 0:
            torch.save({name: t.detach().cpu().clone() for name, t in state.items()}, file)
