"""The modules in which steps are replayed. They have weights only during a replay."""

from __future__ import annotations

import functools
from typing import Iterator, Mapping

import torch
from torch import Tensor, nn

from truestep.protocol.tensorfile import TensorFile
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.toolkit import DTYPES
from truestep.workloads.base import Workload, open_workload
from truestep.workloads.own import OwnWorkload
from truestep.workloads.own.pattern import SURVEYED

_WORTH_FREEING = 1 << 16


@functools.lru_cache(maxsize=16)
def skeleton_of(info: WorkloadInfo, types: tuple[str, str] | None) -> tuple[Workload, nn.Module]:
    """A model whose tensors each replay overwrites. Building one costs more than a step."""
    workload = open_workload(info)
    if isinstance(workload, OwnWorkload):
        workload.pattern = SURVEYED.get(info)
    model = workload.plain_form(workload.build(RunSpec(workload=info.name)))
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(DTYPES[types[1]] if types else torch.float64)
    hollow_out(model)
    return workload, model


def hollow_out(model: nn.Module) -> None:
    """Free a large model's weights, of which only the shapes are needed between replays."""
    for parameter in model.parameters():
        if parameter.numel() >= _WORTH_FREEING:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)


def paired(
    model: nn.Module, weights: Mapping[str, Tensor]
) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Each parameter and its value. A large frozen one is used where it lies in its file."""
    has_such = any(map(is_large_and_frozen, model.parameters()))
    mapped = weights.mapped() if has_such and isinstance(weights, TensorFile) else weights
    for name, parameter in model.named_parameters():
        yield parameter, (mapped if is_large_and_frozen(parameter) else weights)[name]


def is_large_and_frozen(weight: nn.Parameter) -> bool:
    return not weight.requires_grad and weight.numel() >= _WORTH_FREEING
