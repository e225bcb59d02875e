"""A CPU stand-in for the part of PopTorch 3.4 that the IPU plugin calls.

Use it as ``from truestep_ipu import emulator as poptorch``. It keeps PopTorch's rules, so that a
plugin which would break them on an IPU breaks here too. It is not an IPU: see docs/ipu.md.
"""

from __future__ import annotations

from . import optim
from ._annotations import (
    BeginBlock,
    identity_loss,
    isRunningOnIpu,
    recomputationCheckpoint,
    removeBlocks,
    serializedMatMul,
)
from ._executor import PoplarExecutor, inferenceModel, trainingModel
from ._options import Options, PipelinedExecution, ShardedExecution
from ._placement import ipuHardwareIsAvailable
from ._types import AutoStage, Error, MatMulSerializationMode, OutputMode, ReductionType

__version__ = "3.4.0+emulator"

__all__ = [
    "AutoStage",
    "BeginBlock",
    "Error",
    "MatMulSerializationMode",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "ReductionType",
    "ShardedExecution",
    "__version__",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "isRunningOnIpu",
    "optim",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "trainingModel",
]
