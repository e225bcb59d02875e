"""Whole tensors from the pieces that ZeRO and pipelines spread over the ranks.

DeepSpeed's `safe_get_full_*` functions take a collective for each tensor, and give another
tensor's values under `round_robin_gradients`. So this reads what the optimizer itself
holds and is given, and takes one collective for the whole model.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Piece:
    """Elements [start, start + count) of a tensor, which lie in `holder` from `offset` on."""

    name: str
    start: int
    count: int
    holder: Tensor
    offset: int = 0


def master_pieces(engine: Any, parameters: Mapping[str, nn.Parameter]) -> list[Piece]:
    """This rank's pieces, unless another rank has the same."""
    is_split = engine.zero_optimization_stage() == 3 or _is_partitioned(engine.optimizer)
    is_first = is_split or not dist.get_rank(engine.data_parallel_group)
    return own_pieces(engine, parameters) if is_first else []


def _is_partitioned(wrapper: Any) -> bool:
    return hasattr(wrapper, "bit16_groups") or hasattr(wrapper, "bf16_groups")


def own_pieces(engine: Any, parameters: Mapping[str, nn.Parameter]) -> list[Piece]:
    """Where this rank's optimizer keeps its part of each trainable parameter."""
    wrapper, names = engine.optimizer, {id(p): name for name, p in parameters.items()}
    trainable = {name: p for name, p in parameters.items() if p.requires_grad}
    if engine.zero_optimization_stage() == 3:
        return [piece for name, p in trainable.items() for piece in _zero3(wrapper, name, p)]
    if _is_partitioned(wrapper):
        return list(_partitioned(engine, names))
    if not hasattr(wrapper, "fp16_groups"):
        return [Piece(name, 0, p.numel(), p) for name, p in trainable.items()]
    pieces = []
    for index, group in enumerate(wrapper.fp16_groups):
        offset = 0
        for place, parameter in enumerate(group):
            name, count = names[id(parameter)], parameter.numel()
            if hasattr(wrapper, "fp32_groups_flat"):
                pieces.append(Piece(name, 0, count, wrapper.fp32_groups_flat[index], offset))
            else:
                pieces.append(Piece(name, 0, count, wrapper.fp32_groups[index][place]))
            offset += count
    return pieces


def _zero3(wrapper: Any, name: str, parameter: Any) -> Iterator[Piece]:
    group, offset, _ = wrapper.grad_position[wrapper.get_param_id(parameter)]
    for part in zero3_partition(name, parameter):
        yield Piece(
            name, part.start, part.count, wrapper.fp32_partitioned_groups_flat[group], offset
        )


def zero3_partition(name: str, parameter: Any) -> Iterator[Piece]:
    size = parameter.ds_tensor.numel()
    start = dist.get_rank() * size
    if start < parameter.ds_numel:  # else this rank holds only padding
        yield Piece(name, start, min(size, parameter.ds_numel - start), parameter.ds_tensor)


def _partitioned(engine: Any, names: Mapping[int, str]) -> Iterator[Piece]:
    """Each group's parameters are views of one flat tensor, of which a rank has one slice."""
    wrapper, rank = engine.optimizer, dist.get_rank(engine.data_parallel_group)
    if hasattr(wrapper, "bit16_groups"):
        groups, masters = wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups
    else:
        groups, masters = wrapper.bf16_groups, wrapper.fp32_groups_flat_partition
    for group, master in zip(groups, masters):
        first = rank * master.numel()
        for parameter in group:
            place = parameter.storage_offset()
            begin, end = max(place, first), min(place + parameter.numel(), first + master.numel())
            if begin < end:
                yield Piece(names[id(parameter)], begin - place, end - begin, master, begin - first)


def assemble(
    pieces: Iterable[Piece],
    shapes: Mapping[str, torch.Size],
    device: torch.device,
    read: Callable[[Tensor], Tensor | None] = lambda holder: holder,
    group: Any = None,
) -> dict[str, Tensor]:
    """Every tensor of `shapes` in float32, on all ranks. `read` picks what to take of a holder."""
    sizes = [shape.numel() for shape in shapes.values()]
    flat = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
    tensors = dict(zip(shapes, flat.split(sizes)))
    for piece in pieces:
        source = read(piece.holder)
        if source is not None and piece.name in tensors:
            values = source.detach().reshape(-1)[piece.offset : piece.offset + piece.count]
            tensors[piece.name][piece.start : piece.start + piece.count] = values
    dist.all_reduce(flat, group=group)  # exact, since each element is zero on all ranks but one
    return {name: tensors[name].view(shape) for name, shape in shapes.items()}
