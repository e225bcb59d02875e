"""The tensors of a trace's states."""

from __future__ import annotations

from collections import ChainMap
from typing import Mapping

import torch
from torch import Tensor

from truestep.protocol.tensorfile import TensorFile
from truestep.trace import State


def tensors(state: State | None, section: str, rank: int = 0) -> TensorFile:
    assert state is not None, "this comparison needs an observed run"
    return TensorFile.open(state.file(rank)).section(section)


def updated_weights(state: State | None) -> Mapping[str, Tensor]:
    """The tensors that the optimizer works on: masters where there are any."""
    return ChainMap(tensors(state, "masters"), tensors(state, "weights"))  # type: ignore[arg-type]


def identical(one: Tensor, other: Tensor) -> bool:
    if one.dtype != other.dtype:
        one, other = one.double(), other.double()
    return one.shape == other.shape and torch.equal(one, other)
