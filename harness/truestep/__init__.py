"""truestep's public API. Importing it loads neither torch nor pytest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep import imports
from truestep.accelerators.known import known_devices
from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.features import FEATURES
from truestep.findings import Finding, Verdict
from truestep.findings.imitated import Imitation
from truestep.imports import import_users
from truestep.numerics import Numerics
from truestep.optimizers import Optimizer
from truestep.spec import RunSpec
from truestep.target import Backend, Config, Devices, Option, Target, WorkloadInfo
from truestep.trace import Checkpoint, State, Trace
from truestep.trainer import Batch, Context, Progress, Site, Trainer

if TYPE_CHECKING:
    from truestep.accelerators.tf32 import set_tf32, tf32_override, uses_tf32
    from truestep.capture.tape.formulas import formula
    from truestep.engine.oracles.imitations import ImitatingModel
    from truestep.engine.oracles.model import StepOutcome
    from truestep.engine.oracles.optimizer import CpuOptimizer
    from truestep.engine.oracles.rules import Hyperparameters, UpdateRule
    from truestep.hookspecs import hookimpl
    from truestep.stack_view import Share, StackStep, StackView
    from truestep.toolkit import (
        DTYPES,
        apply_pruning,
        given_optimizer,
        new_checkpoint_folder,
        numbered_checkpoints,
        parameter_groups,
        unpruned_name,
    )
    from truestep.userfiles import read_user_file
    from truestep.workloads.base import Layout, Stage, Workload
    from truestep.workloads.recompute import recompute_blocks

__version__ = "0.1.0"

# pytest's process has no torch loaded, and a worker's environment has no pluggy.
_LAZY = {
    "hookimpl": "truestep.hookspecs",
    "read_user_file": "truestep.userfiles",
    "ImitatingModel": "truestep.engine.oracles.imitations",
    "StepOutcome": "truestep.engine.oracles.model",
    "CpuOptimizer": "truestep.engine.oracles.optimizer",
    "Hyperparameters": "truestep.engine.oracles.rules",
    "UpdateRule": "truestep.engine.oracles.rules",
    "DTYPES": "truestep.toolkit",
    "apply_pruning": "truestep.toolkit",
    "given_optimizer": "truestep.toolkit",
    "new_checkpoint_folder": "truestep.toolkit",
    "numbered_checkpoints": "truestep.toolkit",
    "parameter_groups": "truestep.toolkit",
    "unpruned_name": "truestep.toolkit",
    "set_tf32": "truestep.accelerators.tf32",
    "tf32_override": "truestep.accelerators.tf32",
    "uses_tf32": "truestep.accelerators.tf32",
    "formula": "truestep.capture.tape.formulas",
    "Share": "truestep.stack_view",
    "StackStep": "truestep.stack_view",
    "StackView": "truestep.stack_view",
    "recompute_blocks": "truestep.workloads.recompute",
    "Layout": "truestep.workloads.base",
    "Stage": "truestep.workloads.base",
    "Workload": "truestep.workloads.base",
}

__all__ = [
    "DTYPES",
    "FEATURES",
    "Backend",
    "Batch",
    "Checkpoint",
    "Config",
    "Context",
    "CpuOptimizer",
    "Devices",
    "Finding",
    "Hyperparameters",
    "ImitatingModel",
    "Imitation",
    "Layout",
    "Numerics",
    "Optimizer",
    "Option",
    "Progress",
    "RunSpec",
    "SetupError",
    "Share",
    "Site",
    "StackStep",
    "StackView",
    "Stage",
    "State",
    "StepOutcome",
    "Target",
    "Trace",
    "Trainer",
    "Unsupported",
    "UpdateRule",
    "Verdict",
    "WorkerError",
    "Workload",
    "WorkloadInfo",
    "apply_pruning",
    "formula",
    "given_optimizer",
    "hookimpl",
    "import_users",
    "known_devices",
    "new_checkpoint_folder",
    "numbered_checkpoints",
    "parameter_groups",
    "read_user_file",
    "recompute_blocks",
    "set_tf32",
    "tf32_override",
    "unpruned_name",
    "uses_tf32",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'truestep' has no attribute {name!r}")
    return imports.resolve(f"{_LAZY[name]}:{name}")
