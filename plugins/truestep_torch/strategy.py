"""How a configuration runs the model. `Eager` and `Ddp` are here; the others have a module each."""

from __future__ import annotations

import contextlib
import functools
import importlib
from pathlib import Path
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from truestep import DTYPES, Context, Numerics, RunSpec, Unsupported, recompute_blocks
from truestep_torch import abilities, old_half
from truestep_torch.ranks import join_ranks

# Imported late: they take seconds to load, and an old torch lacks what they import.
_LATE = {
    "compile": ("compiled", "Compiled", (2, 7)),
    "fsdp2": ("fsdp2", "Fsdp2", (2, 6)),
    "hsdp": ("fsdp2", "Hsdp", (2, 6)),
    "tensor_parallel": ("tensor_parallel", "TensorParallel", (2, 7)),
    "fsdp2_tensor_parallel": ("tensor_parallel", "ShardedTensorParallel", (2, 7)),
    "pipeline": ("pipeline", "Pipeline", (2, 7)),
}


class Eager:
    """Changes `model` in place, so its tensors keep their names."""

    notes: Sequence[str] = ()
    """What was changed in the model, which a user's script would have to change too."""
    repeat_with = ""

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context, device: torch.device):
        self.model, self.spec, self.context, self.device = model, spec, context, device
        self.numerics = Numerics(compute=spec.precision, autocast=spec.precision != "fp32")
        if spec.variant("weights") == "bf16":
            model.bfloat16()
            types = ("storage", "buffers", "compute", "accumulation", "reduction", "optimizer")
            self.numerics = Numerics(**dict.fromkeys(types, "bf16"))  # type: ignore[arg-type]
        self.checkpoint_format = spec.variant("format", "torch_save")
        self._rounds = spec.precision == "fp16" and old_half.is_needed(device)
        way = spec.variant("checkpointing", "non_reentrant")
        if spec.recompute and way != "memory_budget":  # there the compiler decides
            # Recompute restores only torch's own autocast.
            for name in context.workload.layout.blocks if self._rounds else ():
                block = model.get_submodule(name)
                block.forward = functools.partial(_rounding, block.forward)
            recompute_blocks(model, context.workload.layout, reentrant=way == "reentrant")

    def autocast(self) -> ContextManager[Any]:
        if self._rounds:
            return old_half.RoundedProducts()
        return torch.autocast(self.device.type, DTYPES[self.spec.precision])

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        loss: Tensor = self.model(inputs)
        return loss

    def run_passes(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> float | None:
        """A step's loss, from a strategy that runs the forward and backward passes itself."""
        return None

    def clip(self, threshold: float) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), threshold)

    def save(self, folder: Path, optimizer: Optimizer) -> None:
        """The model and the optimizer, where the format is `dcp`."""
        importlib.import_module("truestep_torch.dcp").save(folder, self.model, optimizer)

    def load(self, folder: Path, optimizer: Optimizer | None) -> None:
        importlib.import_module("truestep_torch.dcp").load(folder, self.model, optimizer)

    def reducing(self, now: bool) -> ContextManager[Any]:
        """Around a micro-batch: whether its backward pass averages the gradients over the ranks."""
        return contextlib.nullcontext()

    def whole(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gather tensors that are split over the ranks."""
        return dict(tensors)

    def placed_like(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def activity(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        """Undo what was done to the process, which will run other cases."""


class Ddp(Eager):
    def __init__(self, model: nn.Module, spec: RunSpec, context: Context, device: torch.device):
        super().__init__(model, spec, context, device)
        layout = context.workload.layout
        is_reentrant = layout.reentrant or spec.variant("checkpointing") == "reentrant"
        if is_reentrant and (layout.reused or layout.unused):
            raise Unsupported(
                "DDP documents that under reentrant checkpointing it takes neither unused layers "
                "nor a block that is called twice"
            )
        # DDP looks for unused parameters through pinned memory.
        can_look = "pinned memory" not in abilities.lacking(device)
        if layout.unused and not can_look:
            raise Unsupported(f"DDP needs pinned memory for unused layers; {device.type} has none")
        join_ranks(device, context.options)
        if torch.__version__ < "2.1":
            # Its gloo cannot broadcast bool, in which GPT-2 keeps a constant mask.
            flags = [name for name, b in model.named_buffers() if b.dtype == torch.bool]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, flags)
        self.replica = DistributedDataParallel(
            model,
            # Small enough that a small model, too, is reduced in several buckets.
            bucket_cap_mb=sum(p.numel() for p in model.parameters()) / 2**20,
            find_unused_parameters=can_look and not is_reentrant,
        )

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        loss: Tensor = self.replica(inputs)
        return loss

    def reducing(self, now: bool) -> ContextManager[Any]:
        return contextlib.nullcontext() if now else self.replica.no_sync()


def strategy_for(config: str) -> type[Eager]:
    if config not in _LATE:
        return Ddp if config == "ddp" else Eager
    module, name, release = _LATE[config]
    require_torch(release, f"the {config} configuration")
    found: type[Eager] = getattr(importlib.import_module(f"truestep_torch.{module}"), name)
    return found


def require_torch(release: tuple[int, int], what: str) -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < release:
        raise Unsupported(f"{what} needs torch {release[0]}.{release[1]} or later")


def _rounding(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with old_half.RoundedProducts():
        return forward(*args, **kwargs)
