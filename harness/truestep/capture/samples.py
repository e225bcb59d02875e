"""Small stand-ins for tensors of any size. Both kinds are linear, so sums can be judged on them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from truestep.capture.tape.slots import is_plain
from truestep.errors import Unsupported

SAMPLE = 4096
_ENDS = 32
_ROWS_AT_ONCE = 256
_HUGE = 1e30
_FOLD = 4093
"""The width to which a sketch folds a tensor: a prime, so that a matrix's rows do not line up."""


@functools.lru_cache(maxsize=None)
def places(count: int) -> Tensor:
    """The places to sample in a flat tensor: both ends, where kernels err most, and all over."""
    if count <= SAMPLE:
        return torch.from_numpy(numpy.arange(count))
    inner = numpy.random.default_rng(count).integers(count, size=SAMPLE - 2 * _ENDS)
    return torch.from_numpy(numpy.unique([*range(_ENDS), *inner, *range(count - _ENDS, count)]))


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside the one with which `torch.func.grad` tracks gradients."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(tensor) if functorch.is_gradtrackingtensor(tensor) else tensor


def local(tensor: Any) -> Tensor:
    """This rank's values of a tensor that may be distributed or sparse."""
    own: Tensor = unwrapped(getattr(tensor, "_local_tensor", tensor))
    own = own.trigger_wait() if hasattr(own, "trigger_wait") else own
    if isinstance(own, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
        raise Unsupported("it has tensors that hold no data")
    own = own.to_dense() if own.is_sparse else own
    if not is_plain(own):
        raise Unsupported(f"it has tensors of the class {type(own).__name__}")
    if own.is_meta or (own.numel() and not own.untyped_storage().nbytes()):
        raise Unsupported("it has tensors that hold no data")
    own = own.detach()
    return torch.view_as_real(own.resolve_conj()) if own.is_complex() else own


def sample(tensor: Tensor) -> Tensor:
    return _taken(own := local(tensor), places(own.numel()))


def _taken(tensor: Tensor, where: Tensor) -> Tensor:
    taken = tensor.reshape(-1)[where.to(tensor.device)].cpu()
    return taken.float() if taken.is_floating_point() and taken.element_size() == 1 else taken


@dataclass(frozen=True)
class Part:
    """Elements `start` to `start + count` of `total`, which lie in a holder from `offset` on."""

    total: int
    start: int
    count: int
    offset: int = 0

    @classmethod
    def whole(cls, tensor: Tensor) -> Part:
        count = local(tensor).numel()
        return cls(count, 0, count)

    @property
    def is_whole(self) -> bool:
        return self.count == self.total

    def _located(self) -> tuple[Tensor, Tensor]:
        """Which of a sample's places this rank has, and where in the holder those lie."""
        within = places(self.total) - self.start
        owned = (within >= 0) & (within < self.count)
        return owned, within[owned] + self.offset

    def owned(self) -> Tensor:
        return self._located()[0]

    def sample(self, holder: Tensor) -> Tensor:
        """A sample of the whole tensor, with zeros for the elements that other ranks have."""
        if self.is_whole:
            return _taken(local(holder), places(self.total) + self.offset)
        owned, where = self._located()
        taken = _taken(local(holder), where)
        return taken.new_zeros(len(owned)).masked_scatter_(owned, taken)

    def squares(self, holder: Tensor) -> float:
        own = local(holder).reshape(-1)[self.offset : self.offset + self.count]
        wide = torch.promote_types(own.dtype, torch.float32)
        pieces = (torch.linalg.vector_norm(piece, dtype=wide) for piece in own.split(1 << 20))
        return math.fsum(float(piece) ** 2 for piece in pieces)


@dataclass(frozen=True, eq=False)
class Grid(Part):
    """The elements of a tensor of this `shape` that have a `kept` index in every dimension."""

    shape: tuple[int, ...] = ()
    kept: tuple[Any, ...] = ()

    def _located(self) -> tuple[Tensor, Tensor]:
        flat = places(self.total).numpy()
        owned, where = numpy.ones(len(flat), bool), numpy.zeros_like(flat)
        indices = numpy.unravel_index(flat, self.shape) if self.shape else ()
        for index, kept in zip(indices, self.kept):
            owned &= numpy.isin(index, kept)
            where = where * len(kept) + numpy.searchsorted(kept, index)
        return torch.from_numpy(owned), torch.from_numpy(where[owned])


def sketch(tensor: Tensor) -> Tensor:
    """A short sum of every element, each with a random sign, so that an error's norm is kept."""
    flat = local(tensor).reshape(-1)
    wide = torch.promote_types(flat.dtype, torch.float32)
    if (rows := len(flat) // _FOLD) < 2:
        return flat.to("cpu", wide, copy=True)
    signs = numpy.random.default_rng(rows).choice([-1.0, 1.0], rows)
    blocks = zip(
        flat[: rows * _FOLD].view(rows, _FOLD).split(_ROWS_AT_ONCE),
        torch.from_numpy(signs).to(flat.device, wide).split(_ROWS_AT_ONCE),
    )
    # Not a matrix product, which TF32 may narrow.
    folded = torch.stack([(block * own[:, None]).sum(0) for block, own in blocks]).sum(0)
    return torch.cat([folded, flat[rows * _FOLD :].to(wide)]).cpu()


def outline(tensor: Tensor) -> Tensor:
    """A sketch of the ordinary elements. A mask's huge or infinite ones would drown the rest."""
    own = local(tensor)
    own = own.float() if own.element_size() == 1 else own
    if not bool((short := sketch(own)).abs().lt(_HUGE).all()):
        short = sketch(own.masked_fill(~(own.abs() < _HUGE), 0))
    return short


def type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]
