"""FSDP2: each block, and then the rest of the model, is split over the ranks."""

from __future__ import annotations

import contextlib
import math
from typing import Any, ContextManager, Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import truestep
from truestep import Context, Numerics, RunSpec
from truestep_torch.ranks import join_ranks, mesh_of
from truestep_torch.strategy import Eager


class Fsdp2(Eager):
    def __init__(self, model: nn.Module, spec: RunSpec, context: Context, device: torch.device):
        super().__init__(model, spec, context, device)
        self.checkpoint_format = "dcp"
        join_ranks(device, context.options)
        policy = MixedPrecisionPolicy()
        if spec.precision != "fp32" and spec.variant("mixed_precision") != "autocast":
            self.numerics = Numerics(compute=spec.precision)
            policy = MixedPrecisionPolicy(
                truestep.DTYPES[spec.precision], torch.float32, cast_forward_inputs=False
            )
        if not all(parameter.is_contiguous() for parameter in model.parameters()):
            self.notes = ["the plugin made a parameter contiguous, since FSDP2 refuses any other"]
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        saved = model.state_dict()
        self.buffers = [name for name, _ in model.named_buffers() if name in saved]
        mesh = self.data_mesh()
        for name in context.workload.layout.blocks:
            fully_shard(model.get_submodule(name), mesh=mesh, mp_policy=policy)
        # In a holder, since torch 2.11 refuses a root that is a ModuleDict.
        self.root: Any = nn.Sequential(model)
        fully_shard(self.root, mesh=mesh, mp_policy=policy)

    def data_mesh(self) -> DeviceMesh:
        mesh: DeviceMesh = mesh_of(self.device.type, shard=self.context.ranks)
        return mesh

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        # As DDP does. FSDP2 leaves each rank its own statistics, and a checkpoint holds one set.
        for name in self.buffers:
            dist.broadcast(self.model.get_buffer(name), 0)
        loss: Tensor = self.root(inputs)
        return loss

    def reducing(self, now: bool) -> ContextManager[Any]:
        self.root.set_requires_gradient_sync(now or self.spec.variant("reduce") == "every_time")
        return contextlib.nullcontext()

    def whole(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return whole(tensors)

    def placed_like(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        return distribute_tensor(
            tensor.to(self.device), parameter.device_mesh, parameter.placements
        )

    def activity(self) -> Mapping[str, int]:
        split = [
            tensor
            for tensor in self.model.state_dict().values()
            if isinstance(tensor, DTensor) and tensor.to_local().numel() < tensor.numel()
        ]
        return {"parameter sharding": len(split)} if self.context.ranks > 1 else {}


class Hsdp(Fsdp2):
    """Two groups of ranks, each of which holds the whole model in shards."""

    def data_mesh(self) -> DeviceMesh:
        groups = 2 - self.context.ranks % 2
        mesh: DeviceMesh = mesh_of(
            self.device.type, copy=groups, shard=self.context.ranks // groups
        )
        return mesh

    def activity(self) -> Mapping[str, int]:
        return super().activity() if self.context.ranks > 2 else {}


def whole(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    split = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    return {**tensors, **dict(zip(split, _gathered(list(split.values()))))}


@torch.no_grad()
def _gathered(tensors: Sequence[DTensor]) -> list[Tensor]:
    """Each `full_tensor()`, in one collective. One for each would take longer than the step."""
    ranks = dist.get_world_size()
    if not tensors or any(
        (t.placements, t.device_mesh.size()) != ((Shard(0),), ranks) for t in tensors
    ):
        return [tensor.full_tensor() for tensor in tensors]
    # Rows are dealt as by torch.chunk, so only the last ranks can be short of them.
    sizes = [math.ceil(t.shape[0] / ranks) * math.prod(t.shape[1:]) for t in tensors]
    shards = [tensor.to_local().flatten() for tensor in tensors]
    ours = torch.cat([F.pad(shard, (0, size - len(shard))) for shard, size in zip(shards, sizes)])
    everyones = [torch.empty_like(ours) for _ in range(ranks)]
    dist.all_gather(everyones, ours)
    return [
        padded.flatten()[: tensor.numel()].view(tensor.shape).to(tensor.dtype)
        for tensor, padded in zip(tensors, torch.stack(everyones).split(sizes, dim=1))
    ]
