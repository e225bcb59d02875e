"""The model and the optimizer through torch.distributed.checkpoint, for any number of ranks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.optim import Optimizer


def save(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    weights, moments = states.get_state_dict(model, optimizer)
    # By default any rank may write a buffer, though each has its own BatchNorm statistics.
    planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    state_dict_saver.save(
        {"model": weights, "optimizer": moments}, checkpoint_id=folder, planner=planner
    )


def load(folder: Path, model: nn.Module, optimizer: Optimizer | None) -> None:
    weights = states.get_model_state_dict(model)
    state_dict_loader.load({"model": weights}, checkpoint_id=folder)
    states.set_model_state_dict(model, weights)
    if optimizer is not None:
        _load_optimizer(folder, model, optimizer)


def _load_optimizer(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    # A load fills in only the state that it is handed, and fails on any that was not saved.
    # So have torch make state for every parameter, and drop that of those never used.
    optimizer.state.clear()
    optimizer.zero_grad()
    moments: dict[str, Any] = states.get_optimizer_state_dict(model, optimizer)
    saved = FileSystemReader(folder).read_metadata().state_dict_metadata
    moments["state"] = {
        name: slots
        for name, slots in moments["state"].items()
        if any(f"optimizer.state.{name}.{slot}" in saved for slot in slots)
    }
    state_dict_loader.load({"optimizer": moments}, checkpoint_id=folder)
    options = states.StateDictOptions(strict=False)
    states.set_optimizer_state_dict(model, optimizer, moments, options=options)
