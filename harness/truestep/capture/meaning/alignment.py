"""How a term's targets lie against the tokens that the model looks up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

import torch
from torch import Tensor

from truestep.capture.meaning.aims import NO_TARGET, Aim

_SHIFTS = (1, 0, 2, -1, 3, 4, 5)
"""Where several fit equally well, as on a text that repeats itself, the first is taken."""
_LEAST_COMPARED, _LEAST_SHARE = 3, 0.7
"""Not all need match: a row's last target is often no input."""


@dataclass(frozen=True)
class Alignment:
    """Targets that are the model's own inputs, `shift` places on. A decoder's shift is 1."""

    tokens: Tensor
    targets: Tensor
    """Like `tokens`, it has one text in each row."""
    shift: int
    matches: int
    is_transposed: bool
    """Whether the model has its texts in columns."""


def align(aim: Aim, inputs: Iterable[Tensor]) -> Alignment | None:
    """Find the tokens that the targets were taken from. A tagger or a masked model has none.

    Give it only tokens that the model reads. Against a call's labels, any shift looks right.
    """
    best, best_share = None, 0.0
    for given in inputs:
        if (over := aim.over(given)) is None:
            continue
        tokens, targets = (own.cpu().reshape(-1, given.shape[-1]) for own in (given, over))
        # A classifier's one label for a row may be any of its tokens.
        counted = targets != NO_TARGET
        is_dense = bool(counted.sum(1).max() > 1) and (len(tokens) == 1 or counted.any(1).sum() > 1)
        for is_transposed in (False, True) if given.ndim == 2 else (False,):
            ours, theirs = (tokens.T, targets.T) if is_transposed else (tokens, targets)
            for shift in _SHIFTS if is_dense else (1,):
                if is_transposed and not shift:
                    continue
                matches, compared = _matches(ours, theirs, shift)
                if compared < _LEAST_COMPARED or matches < _LEAST_SHARE * compared:
                    continue
                share = matches / compared + (shift == 1)  # the innocent reading wins
                if share > best_share:
                    best, best_share = Alignment(ours, theirs, shift, matches, is_transposed), share
    return best


def moved(rows: Tensor, shift: int) -> Tensor:
    """What lies `shift` places on in each row, and `NO_TARGET` beyond its ends."""
    places = torch.arange(rows.shape[1]) + shift
    return rows.roll(-shift, 1).masked_fill((places < 0) | (places >= len(places)), NO_TARGET)


def _matches(tokens: Tensor, targets: Tensor, shift: int) -> tuple[int, int]:
    later = moved(tokens.long(), shift)
    # A run of one token, as padding is, fits every shift.
    telling = (targets != NO_TARGET) & (later != NO_TARGET) & (targets != moved(targets, -1))
    return int((telling & (later == targets)).sum()), int(telling.sum())
