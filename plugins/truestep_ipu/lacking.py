"""Operators that PopTorch lacks, and memory that an IPU lacks. Neither is a failure."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Iterator

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from truestep import Unsupported
from truestep_ipu import memory

_REFUSAL = re.compile(r"Unsupported ops found in compiled model: \[([^]]*)\]")


@contextlib.contextmanager
def as_unsupported(poptorch: Any) -> Iterator[None]:
    """Around a compilation."""
    try:
        yield
    except poptorch.Error as error:
        if found := _REFUSAL.search(str(error)):
            raise Unsupported(f"PopTorch has no {found[1]}") from None
        if found := re.search("Out of memory.*", str(error)):
            raise Unsupported(f"the model does not fit ({found[0]}); {memory.CURE}") from None
        raise


class EvenUpsampling(TorchFunctionMode):
    """Given a size, PopTorch refuses no bilinear upsampling, and scales both sides as the first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.interpolate and (kwargs or {}).get("mode") == "bilinear":
            before, after = (tuple(tensor.shape[2:]) for tensor in (args[0], result))
            if after != tuple(size * (after[0] // before[0]) for size in before):
                raise Unsupported(
                    "PopTorch has aten::upsample_bilinear2d only for one whole factor, "
                    f"not from {before} to {after}"
                )
        return result
