"""How many threads a model is worth."""

from __future__ import annotations

import torch
from torch import nn

_THREADED_FROM_PARAMETERS = 2_000_000


def use_threads(model: nn.Module, available: int) -> None:
    """Threads only slow a small model down."""
    large = sum(p.numel() for p in model.parameters()) >= _THREADED_FROM_PARAMETERS
    torch.set_num_threads(available if large else 1)
