"""Where a rank's part of a distributed tensor lies in the whole, found without a collective."""

from __future__ import annotations

import math
import sys
from typing import Any, Sequence

import numpy
import torch
from torch import Tensor

from truestep.capture.samples import Grid, Part, local
from truestep.errors import Unsupported

_MEAN = 1


def layout_of(tensor: Any) -> Any:
    """The mesh, placements and whole shape, if any. DDP keeps them beside the local tensor."""
    return tensor._spec if hasattr(tensor, "placements") else getattr(tensor, "_st_info", None)


def ranks_in(layout: Any) -> tuple[int, ...]:
    return tuple(layout.mesh.mesh.flatten().tolist())


def part_of(tensor: Tensor, layout: Any = None) -> Part:
    """This rank's part of a tensor. `layout` is for one that does not carry its own."""
    if (layout := layout_of(tensor) or layout) is None:
        return Part.whole(tensor)
    shape, own = tuple(layout.shape), local(tensor)
    if (place := layout.mesh.get_coordinate()) is None:
        return Part(math.prod(shape), 0, 0)
    kept = [numpy.arange(size) for size in shape]
    for axis, runs in _cuts(layout):
        dim, count = layout.placements[axis].dim, layout.mesh.mesh.shape[axis]
        pieces = (_chunk(_chunk(kept[dim], runs, run), count, place[axis]) for run in range(runs))
        kept[dim] = numpy.concatenate(list(pieces))
    if math.prod(map(len, kept)) != own.numel():
        raise Unsupported("its tensors are split in a way that is not followed")
    return Grid(math.prod(shape), 0, own.numel(), shape=shape, kept=tuple(kept))


def _cuts(layout: Any) -> list[tuple[int, int]]:
    """The mesh's axes that shard, in the order in which they cut, each with its number of runs.

    FSDP's axis comes first in the mesh, but cuts what tensor parallelism has left.
    """
    cuts: list[tuple[int, int]] = []
    for axis, placement in reversed(list(enumerate(layout.placements))):
        if hasattr(placement, "dim"):
            runs = int(getattr(placement, "split_factor", 1))
            later = (own for own, _ in cuts if layout.placements[own].dim == placement.dim)
            is_last = runs > 1 and runs == math.prod(layout.mesh.mesh.shape[own] for own in later)
            cuts = [*cuts, (axis, 1)] if is_last else [(axis, runs), *cuts]
    return cuts


def _chunk(indices: Any, count: int, number: int) -> Any:
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def summand(tensor: Tensor, layout: Any = None) -> tuple[Tensor, tuple[int, ...]]:
    """A sample, and the ranks whose samples add up to that of the whole tensor."""
    layout = layout_of(tensor) or layout
    own, index = part_of(tensor, layout).sample(tensor), []
    for axis, placement in enumerate(layout.placements):
        way = str(getattr(placement, "reduce_op", "sum")).lower()
        if way.endswith("avg"):
            own = own / layout.mesh.mesh.shape[axis]
        elif not way.endswith("sum"):
            raise Unsupported(f"it has tensors that are placed as {placement}")
        index.append(
            layout.mesh.get_coordinate()[axis] if placement.is_replicate() else slice(None)
        )
    return own, tuple(layout.mesh.mesh[tuple(index)].flatten().tolist())


def for_all_rows(gradient: Tensor) -> Tensor:
    """This rank's rows of a loss's gradient, scaled to stand for those of all ranks."""
    own = local(gradient)
    is_part = layout_of(gradient) is not None and 0 < own.numel() < gradient.numel()
    return own * (gradient.numel() / own.numel()) if is_part else own


def is_loss_parallel() -> bool:
    """Inside `loss_parallel`, the softmax's node is given a gradient that is already its result."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    handlers = getattr(getattr(kind, "_op_dispatcher", None), "_custom_op_handlers", ())
    return torch.ops.aten.nll_loss_backward.default in handlers


def is_half_of_a_loss(operator: Any, given: Sequence[Tensor]) -> bool:
    """Whether `loss_parallel` differentiates this call together with another."""
    is_part = operator.overloadpacket.__name__.startswith(("_log_softmax", "nll_loss"))
    return is_part and hasattr(given[0], "placements") and is_loss_parallel()


def label_weights(node: Any, gradient: Tensor) -> Tensor:
    """What a node of `nll_loss` weighs each label by."""
    labels = local(node._saved_target).flatten()
    ignored = node._saved_ignore_index - (2**64 if node._saved_ignore_index >= 2**63 else 0)
    weights = (labels != ignored).float()
    if (classes := node._saved_weight) is not None:
        weights = weights * local(classes)[labels * (labels != ignored)]
    if node._saved_reduction == _MEAN:
        weights = weights / weights.sum()
    found: Tensor = weights * local(gradient).flatten()
    return found.cpu().double()
