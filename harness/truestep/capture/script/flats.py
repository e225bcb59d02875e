"""The weights inside the flat parameters of the first FSDP."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture.samples import Part
from truestep.errors import Unsupported


@dataclass(frozen=True)
class Member:
    """A weight inside a tensor of FSDP's."""

    module: int
    """The `id` of the weight's module."""
    short: str
    part: Part
    """This rank's elements, as they lie in that tensor while it is sharded."""
    whole: Part
    """All of its elements, as they lie in the gradient that autograd gives the flat parameter."""
    is_trainable: bool


class Flats:
    def __init__(self) -> None:
        self.members: Any = WeakIdKeyDictionary()
        """By flat parameter, and with `use_orig_params` by weight too."""
        self.wrappers: Any = WeakIdKeyDictionary()
        self.reduced_in = ""

    def note(self, wrapper: nn.Module) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        """Yield each of a new wrapper's tensors, with the ranks that average its gradient."""
        if "_handle" not in vars(wrapper):
            raise Unsupported("the first FSDP is followed only from torch 2.1 on")
        if (handle := vars(wrapper)["_handle"]) is None:
            return
        flat, ranks = handle.flat_param, _ranks_of(wrapper)
        if any(own is not None for own in flat._param_extensions):
            raise Unsupported("the first FSDP is not followed over tensor parallelism")
        self.wrappers[wrapper] = None
        if torch.finfo(handle._reduce_dtype).bits < 32:
            self.reduced_in = str(handle._reduce_dtype).rpartition(".")[2]
        self.members[flat] = members = list(_members(flat))
        yield flat, ranks
        for weight, member in zip(flat._params or (), members):
            self.members[weight] = [replace(member, part=replace(member.part, offset=0))]
            yield weight, ranks

    def viewed_by(self, tensor: Tensor) -> Member | None:
        """The weight that a view of a gathered flat parameter stands for."""
        if not self.members or (flat := tensor._base) is None:
            return None
        start = tensor.storage_offset() - flat.storage_offset()
        there = (own for own in self.members.get(flat, ()) if own.whole.offset == start)
        return next((own for own in there if own.whole.total == tensor.numel()), None)

    def shards(self) -> Iterator[tuple[Member, Tensor]]:
        """Each weight with its rank's shard, which stays even while the weight is gathered."""
        for wrapper in list(self.wrappers):
            flat = wrapper._handle.flat_param
            shard = getattr(flat, "_local_shard", flat)
            yield from ((member, shard) for member in self.members[flat])


def _members(flat: Any) -> Iterator[Member]:
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    starts_of_weights = (at for at, is_gap in zip(starts, flat._is_padding_mask) if not is_gap)
    rows = zip(flat._param_infos, flat._numels, flat._shard_param_infos, starts_of_weights)
    for place, (info, total, shard, start) in enumerate(rows):
        own = shard.intra_param_start_idx, shard.numel_in_shard, shard.offset_in_shard
        part = Part(total, *own) if shard.in_shard else Part(total, 0, 0)
        is_trainable = (flat._params[place] if flat._params else flat).requires_grad
        whole = Part(total, 0, total, start)
        yield Member(id(info.module), info.param_name, part, whole, is_trainable)


def _ranks_of(wrapper: Any) -> tuple[int, ...]:
    ranks = tuple(dist.get_process_group_ranks(wrapper.process_group))
    if (across := vars(wrapper).get("_inter_node_pg")) is None:
        return ranks
    # Hybrid sharding averages over a grid, of which a rank knows its own row and column.
    column = dist.get_process_group_ranks(across)
    return tuple(sorted(one + other - dist.get_rank() for one in ranks for other in column))
