"""The error, the enumerations and the logger that the rest of the emulator shares."""

from __future__ import annotations

import enum
import logging

logger = logging.getLogger("truestep_ipu.emulator")


class Error(Exception):
    """What PopTorch raises when its compiler or runtime refuses something."""


class OutputMode(enum.IntEnum):
    """Which micro-batches' results a call returns."""

    Final = 0
    All = 2
    Sum = 3
    Default = 4


class ReductionType(enum.IntEnum):
    """How gradients are combined over accumulation steps and replicas."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class AutoStage(enum.IntEnum):
    """How blocks are numbered as pipeline stages."""

    SameAsIpu = 0
    AutoIncrement = 1


class MatMulSerializationMode(enum.Enum):
    """The dimension along which a matrix product is split."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


def require(condition: bool, message: str) -> None:
    """Raise ``AssertionError``, as PopTorch does for a bad argument, even under ``python -O``."""
    if not condition:
        raise AssertionError(message)
