"""Whether a model can fit on its IPUs, which is quicker to work out than to compile."""

from __future__ import annotations

import collections
from typing import Mapping

from torch import nn

from truestep import RunSpec, Unsupported

IPU_BYTES = 1472 * 638_976
"""The tiles of a GC200, Bow or C600, and the bytes on each."""
CURE = "try ipu:pipelined with more IPUs (--target-option ipus=N)"
_MOMENTS = {"sgd": 0, "momentum": 1, "adamw": 2, "lamb": 2}


def require_room(model: nn.Module, spec: RunSpec, ipu_of_block: Mapping[str, int]) -> None:
    """Code and activations need room too, so a model that passes may still fail to compile."""
    in_float32 = _MOMENTS.get(spec.optimizer, 0) + (spec.accumulation > 1)
    used: collections.Counter[int] = collections.Counter()
    for name, parameter in model.named_parameters():
        ipu = next((n for block, n in ipu_of_block.items() if name.startswith(f"{block}.")), 0)
        width = parameter.element_size() + 4 * in_float32 * parameter.requires_grad
        used[ipu] += parameter.numel() * width
    for ipu, size in used.most_common(1):
        if size > IPU_BYTES:
            raise Unsupported(
                f"{spec.workload} does not fit: its weights and optimizer state take "
                f"{size >> 20:,} MiB on IPU {ipu}, which has {IPU_BYTES >> 20}; {CURE}"
            )
