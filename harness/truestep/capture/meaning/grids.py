"""A call's tokens as rows of positions, and what its targets, masks and positions say of them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.capture.meaning.aims import NO_TARGET, Aim
from truestep.capture.meaning.alignment import align, moved
from truestep.capture.meaning.reruns import ExtraPass, Lookup, Scored

_MOST_CUT = 2
"""How many of the last positions a model may drop, since they have no target."""


@dataclass(frozen=True)
class TokenGrid:
    """The ids of one lookup, by row and position."""

    number: int
    ids: Tensor
    is_turned: bool = False
    """Whether the lookup had the positions first."""
    turns_back: bool = False
    """Whether the model swaps rows and positions between that lookup and a flat result."""

    @classmethod
    def both(cls, number: int, lookup: Lookup) -> list[TokenGrid]:
        if lookup.ids.ndim == 1:
            return [cls(number, lookup.ids[None])]
        return [cls(number, lookup.ids), cls(number, lookup.ids.T, True)]

    def laid_out(self, tensor: Tensor) -> Tensor | None:
        """A tensor with a vector for each token, by row and position. It may lack the last."""
        rows, length = self.ids.shape
        for own in range(length, max(1, length - 1 - _MOST_CUT), -1):
            ways = {(rows, own): False, (own, rows): True}
            if tensor.ndim == 3 and tuple(tensor.shape[:2]) in ways:
                is_turned = self.is_turned if rows == own else ways[len(tensor), tensor.shape[1]]
                return tensor.transpose(0, 1) if is_turned else tensor
            if tensor.ndim == 2 and len(tensor) == rows * own:
                if self.is_turned == self.turns_back:
                    return tensor.reshape(rows, own, -1)
                return tensor.reshape(own, rows, -1).transpose(0, 1)
        return None

    def alike(self, named: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The inputs that have one number for each token."""
        for name, tensor in named.items():
            own = tensor[None] if tensor.ndim == 1 else tensor
            if own.shape == self.ids.shape:
                yield name, own.long()
            elif own.shape[::-1] == self.ids.shape:
                yield name, own.T.long()

    def filled(self, values: Tensor, filling: int = 0) -> Tensor:
        """Values by row and position, with `filling` for the last positions if they lack those."""
        return F.pad(values, (0, self.ids.shape[1] - values.shape[1]), value=filling)


@dataclass(frozen=True)
class Predicted:
    """The tokens that a loss predicts: at each `counted` position, the one `shift` further on."""

    grid: TokenGrid
    shift: int
    counted: Tensor
    term: int | None
    """The cross entropy of the pass that scores them, if it has one."""


def predicted_in(
    seen: ExtraPass, outside: Sequence[Tensor], named: Mapping[str, Tensor]
) -> Predicted | None:
    """`outside` are the targets of losses that the pass itself does not show."""
    grids = [grid for each in enumerate(seen.lookups) for grid in TokenGrid.both(*each)]
    grids += [replace(grid, turns_back=True) for grid in grids if min(grid.ids.shape) > 1]
    # A decoder comes after its encoder, and positions are looked up as well as tokens.
    grids.sort(key=lambda grid: (bool((grid.ids.diff() == 1).all()), grid.turns_back, -grid.number))
    terms, found = [*seen.scored, *map(Scored, outside)], []
    for (number, term), grid in itertools.product(enumerate(terms), grids):
        if (targets := grid.laid_out(term.targets.reshape(-1, 1))) is not None:
            found += _aligned(grid, targets[..., 0], None if term.scores is None else number)
    for grid in () if found else grids:  # the model shifts such labels, in a way of its own
        for labels in (own for name, own in grid.alike(named) if name == "labels"):
            if ((labels == grid.ids) | (labels < 0)).all():
                found += _aligned(grid, labels[:, 1:], None)
    return min(found, key=lambda own: (not own.shift, own.shift), default=None)


def _aligned(grid: TokenGrid, targets: Tensor, term: int | None) -> list[Predicted]:
    targets = grid.filled(targets.clamp(min=NO_TARGET), NO_TARGET)
    found = align(Aim("", targets.flatten(), True), [grid.ids])
    if found is None or found.is_transposed or found.shift < 0:
        return []
    counted = (targets != NO_TARGET) & (targets == moved(grid.ids, found.shift))
    if not found.shift and (counted != (targets != NO_TARGET)).any():
        return []  # a masked model that is also scored on the tokens in view
    return [Predicted(grid, found.shift, counted, term)]


def given_grids(seen: ExtraPass, named: Mapping[str, Tensor]) -> list[TokenGrid]:
    """The lookups of inputs, from the largest table down, each laid out as its input is."""
    found = [
        grid
        for number, lookup in sorted(enumerate(seen.lookups), key=lambda each: -each[1].table)
        for grid in TokenGrid.both(number, lookup)
        if any(torch.equal(grid.ids, torch.atleast_2d(own).long()) for own in named.values())
    ]
    return [grid for grid in found if len(grid.ids.unique()) > 2]


def padding_of(grid: TokenGrid, named: Mapping[str, Tensor]) -> Tensor:
    """Where a mask sets the ends of rows apart, and those hold one and the same token."""
    for name, mask in grid.alike(named):
        if "mask" not in name and not name.startswith("/"):
            continue
        if "loss" in name or "label" in name or not ((mask == 0) | (mask == 1)).all():
            continue
        for padding in (mask == 0, mask == 1):
            kept = (~padding).long()
            is_at_ends = not (
                padding & (kept.cumsum(1) > 0) & (kept.flip(1).cumsum(1).flip(1) > 0)
            ).any()
            is_one_token = len(grid.ids[padding].unique()) == 1
            if is_at_ends and is_one_token and bool(kept.any(1).all()):
                return padding
    return torch.zeros_like(grid.ids, dtype=torch.bool)


def unattended(grid: TokenGrid, named: Mapping[str, Tensor]) -> Tensor:
    """The positions that may be padding, whose own predictions mean nothing."""
    leads = (grid.ids == grid.ids[:, :1]).long().cumprod(1).bool()
    masks = (own == 0 for name, own in grid.alike(named) if name.endswith("attention_mask"))
    own = next(masks, leads & (grid.ids.shape[1] > 2))
    return own | padding_of(grid, named)


def documents_of(grid: TokenGrid, named: Mapping[str, Tensor]) -> Tensor:
    """Each token's document within its row, by positions that start again or by stated lengths."""
    starts = torch.zeros_like(grid.ids, dtype=torch.bool)
    for name, own in grid.alike(named):
        if "pos" in name and bool(((own.diff() == 1) | (own[:, 1:] <= 1)).all()):
            starts[:, 1:-1] |= (own[:, :-2] > 0) & (own[:, 1:-1] == 0) & (own[:, 2:] == 1)
    for name, own in named.items():
        if "cu_seq" in name and own.ndim == 1 and int(own[-1]) == grid.ids.numel():
            starts |= torch.isin(torch.arange(starts.numel()), own).view(starts.shape)
    starts[:, 0] = False
    starts[:, 1:] &= ~padding_of(grid, named)[:, :-1]
    return starts.cumsum(1)
