"""Pieces that most trainers need."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.errors import SetupError
from truestep.imports import import_users
from truestep.spec import RunSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parameter_groups(model: nn.Module, spec: RunSpec) -> list[dict[str, Any]]:
    """The trainable parameters as torch's optimizers take them, with the spec's rate and decay."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups.setdefault(spec.hyperparameters(parameter.ndim), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]


def given_optimizer(spec: RunSpec, groups: Sequence[Mapping[str, Any]]) -> torch.optim.Optimizer:
    """An optimizer of the class that the user named. Only its own arguments set its decay."""
    module, _, name = spec.optimizer_class.rpartition(":")
    kind = getattr(import_users(module), name, None)
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise SetupError(f"{spec.optimizer_class} is no subclass of torch.optim.Optimizer")
    own = [{key: group[key] for key in ("params", "lr") if key in group} for group in groups]
    arguments = {**json.loads(spec.optimizer_arguments), "lr": spec.rate}
    try:
        return kind(own, **arguments)
    except (TypeError, ValueError) as error:
        raise SetupError(f"{spec.optimizer_class} refuses {arguments}: {error}") from None


def new_checkpoint_folder(root: Path, step: int) -> Path:
    """The first of `step_N`, `step_N.1`, ... that does not exist yet. It is not created."""
    names = (f"step_{step}.{copy}" if copy else f"step_{step}" for copy in itertools.count())
    return next(root / name for name in names if not (root / name).exists())


def numbered_checkpoints(root: Path) -> list[Path]:
    """The folders that `new_checkpoint_folder` named, oldest first."""
    matches = {path: re.fullmatch(r"step_(\d+)(?:\.(\d+))?", path.name) for path in root.iterdir()}
    order = {path: (int(m[1]), int(m[2] or 0)) for path, m in matches.items() if m}
    return sorted(order, key=order.__getitem__)


def unpruned_name(name: str) -> str:
    """A parameter's name before `torch.nn.utils.prune` added `_orig` to it."""
    return name[: -len("_orig")] if name.endswith("_orig") else name


def apply_pruning(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each `NAME_orig` and `NAME_mask` of `torch.nn.utils.prune` as `NAME`."""
    plain = dict(state)
    for name in [unpruned_name(key) for key in state if key.endswith("_orig")]:
        plain[name] = plain.pop(f"{name}_orig") * plain.pop(f"{name}_mask")
    return plain
