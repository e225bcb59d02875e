"""A script's DeepSpeed engines, as `truestep watch` must see them."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from truestep import Share, StackStep, StackView, Unsupported
from truestep_deepspeed.shards import own_pieces, zero3_partition

_NATIVE_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")
_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


class DeepSpeedView(StackView):
    package = "deepspeed"

    def __init__(self, skipped: Callable[[Optimizer], None]) -> None:
        super().__init__(skipped)
        self._engine: Any = None
        """The one that is taking its step."""
        self._loss_scale = 1.0
        self._stage: tuple[int, int] | None = None

    def attach(self) -> None:
        kind = sys.modules["deepspeed"].DeepSpeedEngine
        take_step = kind._take_model_step

        @functools.wraps(take_step)
        def watched_step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            # Read now, since DeepSpeed changes the scale before it calls the optimizer.
            self._engine, self._loss_scale = engine, loss_scale(engine)
            before = engine.skipped_steps
            try:
                result = take_step(engine, *args, **kwargs)
            finally:
                self._engine = None
            if engine.skipped_steps > before:
                self.skipped(engine.basic_optimizer)
            return result

        kind._take_model_step = watched_step
        self._attach_to_pipelines(sys.modules["deepspeed"].PipelineEngine)

    def _attach_to_pipelines(self, kind: Any) -> None:
        train_batch, table = kind.train_batch, kind._INSTRUCTION_MAP
        key = next(key for key in table if key.__name__ == "BackwardPass")
        run_backward = table[key]

        def watched_backward(engine: Any, *args: Any, **kwargs: Any) -> Any:
            self._stage = engine.stage_id, engine.num_stages
            try:
                return run_backward(engine, *args, **kwargs)
            finally:
                self._stage = None

        @functools.wraps(train_batch)
        def watched_batch(engine: Any, *args: Any, **kwargs: Any) -> Any:
            self.between_steps()
            return train_batch(engine, *args, **kwargs)

        kind.train_batch, table[key] = watched_batch, watched_backward

    def stage(self) -> tuple[int, int] | None:
        return self._stage

    def step(self, optimizer: Optimizer, kwargs: Mapping[str, Any]) -> StackStep | None:
        engine = self._engine
        if engine is None:
            return None
        if setting := next(_unsupported(engine, optimizer, kwargs), None):
            raise Unsupported(f"DeepSpeed's gradients cannot be followed with {setting}")
        stepped = [holder for group in optimizer.param_groups for holder in group["params"]]
        wrapper = engine.optimizer
        groups = next((getattr(wrapper, n) for n in _GROUPS if hasattr(wrapper, n)), [stepped])
        weights = {str(id(weight)): weight for group in groups for weight in group}
        holders = set(map(id, stepped))
        shares = [
            Share(weight, _shape(weight), piece.holder, piece.start, piece.count, piece.offset)
            for piece in own_pieces(engine, weights)
            for weight in [weights[piece.name]]
            if id(piece.holder) in holders
        ]
        return StackStep(
            shares,
            ranks=tuple(
                engine.grid.dp_group
                if engine.pipeline_parallelism
                else range(dist.get_world_size())
            ),
            loss_scale=self._loss_scale,
            clip=float(engine.gradient_clipping()) or None,
            # At ZeRO 3, DeepSpeed's CPU Adam unscales and clips as it reads.
            factor=float(kwargs.get("grad_scale", 1.0)),
            reduced_in=_reduced_in(engine),
            rule=_rule(optimizer),
        )

    def held(self, weight: nn.Parameter) -> Share | None:
        holder = getattr(weight, "ds_tensor", None)
        if holder is None or not holder.numel():  # NVMe leaves an empty one
            return None
        piece = next(zero3_partition("", weight), None)
        start, count = (piece.start, piece.count) if piece else (0, 0)
        return Share(weight, _shape(weight), holder, start, count)


def loss_scale(engine: Any) -> float:
    if not engine.fp16_enabled():
        return 1.0
    wrapper = engine.optimizer
    return float(getattr(wrapper, "loss_scale_config", wrapper).cur_scale)


def _shape(weight: nn.Parameter) -> tuple[int, ...]:
    return tuple(getattr(weight, "ds_shape", weight.shape))


def _reduced_in(engine: Any) -> str:
    kinds = (engine.get_data_types()[1], engine.communication_data_type)
    coarsest = max(kinds, key=lambda kind: torch.finfo(kind).eps)
    return str(coarsest).rpartition(".")[2] if torch.finfo(coarsest).bits < 32 else ""


def _rule(optimizer: Any) -> str:
    is_plain = all(group.get("bias_correction") for group in optimizer.param_groups)
    name = type(optimizer).__name__
    # FusedAdam counts the steps of a group on its last tensor, and torch those of each tensor.
    is_shared = name == "FusedAdam" and any(len(g["params"]) > 1 for g in optimizer.param_groups)
    if name not in _NATIVE_ADAMS or is_shared or not is_plain:
        return ""
    return "AdamW" if optimizer.adam_w_mode else "Adam"


def _unsupported(engine: Any, optimizer: Optimizer, kwargs: Mapping[str, Any]) -> Iterator[str]:
    wrapper, zero, name = engine.optimizer, engine._config.zero_config, type(optimizer).__name__
    devices = [getattr(part, "device", "") for part in (zero.offload_optimizer, zero.offload_param)]
    is_piped = engine.pipeline_parallelism
    slices = engine.grid.get_slice_parallel_world_size() if is_piped else engine.mp_world_size
    is_split = slices > 1 or getattr(engine, "sequence_parallel_size", 1) > 1
    scalers = (engine, "torch_autocast_z0_gradscaler"), (wrapper, "torch_autocast_gradscaler")
    settings = {
        "weights that are tied across stages": is_piped and engine.module.tied_comms,
        "offload to NVMe": "nvme" in devices,
        "a part of the optimizer offloaded": getattr(zero.offload_optimizer, "ratio", 1) < 1,
        "its own layers of experts": engine.has_moe_layers,
        "tensor or sequence parallelism": is_split,
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "quantized gradients": zero.zero_quantized_gradients,
        "ZenFlow": getattr(engine, "zenflow", False),
        "torch_autocast in fp16": any(getattr(*scaler, None) for scaler in scalers),
        # These are given something else than the mean of the ranks' gradients.
        name: "Muon" in name or "Onebit" in name or name == "ZeroOneAdam" or "grads" in kwargs,
    }
    return (setting for setting, is_on in settings.items() if is_on)
