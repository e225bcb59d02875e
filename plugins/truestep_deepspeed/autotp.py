"""AutoTP: the engine splits a model's linear layers over the ranks, which share their rows."""

from __future__ import annotations

import re
from typing import Any, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep import Layout, Unsupported
from truestep_deepspeed.views import Views


def tensor_parallel(
    deepspeed: Any, model: nn.Module, layout: Layout, ranks: int
) -> dict[str, object]:
    """The section of the config. A model from transformers may bring its own plan."""
    if not hasattr(deepspeed.DeepSpeedEngine, "_apply_autotp_partitioning"):
        raise Unsupported(f"deepspeed {deepspeed.__version__} takes no plan for AutoTP")
    section: dict[str, object] = {"autotp_size": ranks, "tp": {"tp_grain_size": 1}}
    if layout.pairs:
        specs = [
            {"patterns": [rf"(.*\.)?{re.escape(name)}\.weight$"], "partition_type": kind}
            for pair in layout.pairs
            for name, kind in zip(pair, ("column", "row"))
        ]
        return {**section, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
    if not getattr(getattr(model, "config", None), "base_model_tp_plan", None):
        raise Unsupported("AutoTP needs a plan of which layers to split, and this model has none")
    return section


class SplitViews(Views):
    """Each rank's optimizer holds its own parts, which are then joined."""

    def attach(self, engine: Any, observed: bool) -> None:
        self.parameters = dict(self.model.named_parameters())  # the engine has put in others
        self.trainable = {n: p.shape for n, p in self.parameters.items() if p.requires_grad}
        super().attach(engine, observed)
        engine.first_dataloader_check.remove()  # it raises on inputs that are one dict
        own = self.assemble
        group = engine.data_parallel_group
        self.assemble = lambda *args, **more: self._joined(own(*args, **more, group=group))

    def state(self, suffix: str = "") -> dict[str, Tensor]:
        return self._joined(super().state(suffix))

    def split(self) -> int:
        return sum(weight.shape != self.shapes[name] for name, weight in self.parameters.items())

    def _joined(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = {n: t.detach().cpu() for n, t in tensors.items() if t.shape != self.shapes[n]}
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, own)
        for name, part in own.items():
            dim = next(n for n, size in enumerate(part.shape) if size != self.shapes[name][n])
            own[name] = torch.cat([each[name] for each in parts], dim)
        return {**tensors, **own}
