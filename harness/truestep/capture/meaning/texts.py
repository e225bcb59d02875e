"""The tokens that a model reads, and what a loss's targets make of their padding and their ends."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.meaning.aims import NO_TARGET, Aim, Aside
from truestep.capture.meaning.alignment import Alignment, align, moved
from truestep.capture.meaning.operands import PAIRING, Operands, operands_of
from truestep.capture.tape.slots import is_plain
from truestep.findings import rows as marks
from truestep.findings.rows import TargetRow
from truestep.protocol.targets import TermTargets

_MOST_KEPT, _MOST_OPERANDS, _LONGEST_ROW = 32, 1 << 16, 4096
_MASK = "attention_mask"


class Texts:
    """What the forward passes since the last backward pass have read."""

    def __init__(self, aside: Aside, shows_tokens: bool) -> None:
        self._aside, self._shows_tokens = aside, shows_tokens
        self.tokens: collections.deque[Tensor] = collections.deque(maxlen=_MOST_KEPT)
        """What each embedding has looked up."""
        self._masked: collections.deque[tuple[Tensor, Tensor]] = collections.deque(
            maxlen=_MOST_KEPT
        )
        self._ends: set[int] = set()
        self.operands: dict[int, Operands] = {}
        """By the number of the call's node."""

    def note_operator(self, name: str, args: Sequence[Any], node: int | None) -> None:
        """Note a call in a forward pass, whose node has that number if it gets one."""
        if name != "embedding" and (name not in PAIRING or node is None):
            return
        with self._aside():
            if name == "embedding":
                if is_plain(args[1]) and args[1].numel() > 2 and not args[1].is_meta:
                    self.tokens.append(args[1].clone())
            elif node is not None and (found := operands_of(name, args)):
                if len(self.operands) >= _MOST_OPERANDS:  # a loss comes last
                    del self.operands[next(iter(self.operands))]
                self.operands[node] = found

    def note_call(self, module: nn.Module | None, named: Mapping[str, Tensor]) -> None:
        """Note the masks among a model's arguments, and the tokens that it ends a text with."""
        for name, mask in named.items():
            tokens = named.get(name.replace(_MASK, "input_ids"))
            if name == _MASK and tokens is None:
                tokens = next(iter(named.values()))
            is_its_mask = _MASK in name and tokens is not mask
            if is_its_mask and tokens is not None and tokens.shape == mask.shape:
                self._masked.append((tokens.clone(), mask != 0))
        for own in () if module is None or self._ends else module.modules():
            for settings in map(vars(own).get, ("config", "generation_config")):
                ends = getattr(settings, "eos_token_id", None)
                ends = ends if isinstance(ends, (list, tuple)) else [ends]
                self._ends.update(end for end in ends if isinstance(end, int) and end >= 0)

    def clear(self) -> None:
        for kept in (self.tokens, self._masked, self.operands):
            kept.clear()

    def describe(self, aim: Aim) -> TermTargets:
        counts = aim.line, len(aim.targets), int((aim.targets != NO_TARGET).sum())
        if found := align(aim, self.tokens):
            return self._of_a_text(counts, found)
        for given in (own for own in self.tokens if own.ndim == 2 and own.shape[1] > 1):
            if (targets := aim.over(given)) is not None:
                real = self._mask_of(tokens := given.cpu())
                # Nothing shows that the mask is the targets', and not an encoder's.
                padding = (targets == NO_TARGET) & (False if real is None else ~real)
                return TermTargets(*counts, row=self._row(tokens, targets, None, padding))
        return TermTargets(*counts)

    def _of_a_text(self, counts: tuple[str, int, int], found: Alignment) -> TermTargets:
        tokens, targets = found.tokens.long(), found.targets
        counted, real = targets != NO_TARGET, self._mask_of(tokens)
        padding = _padding_of(tokens) if real is None else ~real
        ends = self._ends or (set() if real is None else _end_that_pads(tokens, real))
        known = torch.tensor(sorted(ends), dtype=torch.long)
        is_end = torch.isin(targets, known) & ~padding
        is_text = ~_last_run(tokens) if real is None else real
        comes_next = moved((torch.isin(tokens, known) & is_text).long(), 1) == 1
        # The first token after a text may be trained on purpose, as its end.
        is_inside = padding & (moved(padding.long(), found.shift) != 0)
        return TermTargets(
            *counts,
            shift=found.shift,
            matches=found.matches,
            padding=int((counted & is_inside).sum()),
            ends=int(torch.isin(targets, known).sum()) if ends else None,
            ignored_ends=int((comes_next & ~counted & (moved(targets, -1) != NO_TARGET)).sum()),
            row=self._row(tokens, targets, found.shift, is_inside | (padding & ~counted), is_end),
        )

    def _mask_of(self, tokens: Tensor) -> Tensor | None:
        """Which of the tokens are no padding. A mask over unlike tokens is of another kind."""
        same = (m.cpu() for own, m in self._masked if torch.equal(own.cpu().long(), tokens.long()))
        return next((mask for mask in same if len(tokens[~mask].unique()) < 2), None)

    def _row(
        self,
        tokens: Tensor,
        targets: Tensor,
        shift: int | None,
        padding: Tensor,
        is_end: Tensor | None = None,
    ) -> TargetRow:
        counted = targets != NO_TARGET
        kinds = [marks.IGNORED, marks.TRAINED, marks.PADDING, marks.TRAINED_PADDING, marks.END]
        codes = counted.long() + 2 * padding.long()
        codes = codes if is_end is None else codes.masked_fill(is_end, kinds.index(marks.END))
        variety = torch.stack([(codes == code).any(1) for code in range(len(kinds))]).sum(0)
        row = int(variety.argmax())
        text = "".join(kinds[code] for code in codes[row, :_LONGEST_ROW].tolist())
        if not self._shows_tokens:
            return TargetRow(text, tokens.shape[1], shift)
        inputs, aims = (tuple(own[row, :_LONGEST_ROW].tolist()) for own in (tokens, targets))
        return TargetRow(text, tokens.shape[1], shift, inputs, aims)


def _last_run(tokens: Tensor) -> Tensor:
    """Where each row has only its last token left."""
    return (tokens == tokens[:, -1:]).flip(1).long().cumprod(1).flip(1).bool()


def _padding_of(tokens: Tensor) -> Tensor:
    """Without a mask, padding is a token that fills rows of unlike lengths, and is in no text."""
    run = _last_run(tokens)
    lengths = run.sum(1)
    is_filler = tokens == tokens[int(lengths.argmax()), -1]
    is_in_a_text = (is_filler & ~run)[:, 1:].any()  # it may also be what a decoder starts with
    is_padding = int(lengths.max()) > max(2, int(lengths.min())) and not is_in_a_text
    return run & is_filler & is_padding


def _end_that_pads(tokens: Tensor, real: Tensor) -> set[int]:
    """The token that both ends every padded text and pads it, if there is one."""
    lasts = real & (moved(real.long(), 1) == 0)
    found = {*tokens[lasts].tolist(), *tokens[~real].tolist()}
    return found if len(found) == 1 and bool(lasts.any()) else set()
