"""Which tokens a model's predictions move with.

A healthy model takes two passes: one as it is, and one with every question's tokens changed at
once. Only if a prediction then moves that should not is each question asked by itself.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.meaning import grids
from truestep.capture.meaning.reruns import ExtraPass, Pick, Trail, moves, rerun
from truestep.errors import Unsupported
from truestep.findings.sights import Sight
from truestep.protocol.influence import DOCUMENTS, LATER, PADDING, ROWS, Influence, TokenLeak

_ROUNDING = torch.finfo(torch.float32).eps ** 0.5 / 4
"""No float32 kernel loses half of its digits by adding in another order."""
_JUMP = 16
"""Rounding grows from module to module, and never by this factor at once."""


class Question(NamedTuple):
    changes: Mapping[int, Tensor]
    """By lookup, the tokens to change, by row and position."""
    still: Tensor
    """The predictions that must not move with them."""


def probe(
    model: nn.Module,
    call: Callable[[], Any],
    named: Mapping[str, Tensor],
    outside: Sequence[Tensor] = (),
) -> Influence:
    """`call` runs the model with the same draws each time, on inputs of which `named` are whole.

    `outside` are targets that the call does not show. Nothing is asked of a model without tokens.
    """
    named = {name: own.cpu() for name, own in named.items() if own.ndim in (1, 2, 3, 4)}
    base = rerun(model, call, {})
    aim, given = grids.predicted_in(base, outside, named), grids.given_grids(base, named)
    if not (aim or given):
        return Influence(passes=1)
    return _Questioning(model, call, named, base, aim, given).run()


class _Questioning:
    def __init__(
        self,
        model: nn.Module,
        call: Callable[[], Any],
        named: Mapping[str, Tensor],
        base: ExtraPass,
        aim: grids.Predicted | None,
        given: Sequence[grids.TokenGrid],
    ) -> None:
        self._model, self._call, self._named, self._base = model, call, named, base
        self._aim, self._grid = aim, aim.grid if aim else given[0]
        self._grids = {grid.number: grid for grid in (*given, self._grid)}
        self._passes = 1
        self._sights: list[tuple[Tensor, Tensor]] = []
        self._source, self._has_positions = self._find_predictions()
        self._live = ~grids.unattended(self._grid, named)
        if aim:
            self._live &= aim.counted

    def _find_predictions(self) -> tuple[Callable[[ExtraPass], Any], bool]:
        """How to get a pass's predictions, and whether each position has one or only each row."""
        base, grid, term = self._base, self._grid, self._aim and self._aim.term
        if term is not None:
            return lambda seen: seen.scored[term].scores.flatten(0, -2), True
        sources: list[Callable[[ExtraPass], Any]] = [
            *(lambda seen, n=n: seen.returned[n] for n in range(len(base.returned))),
            *(lambda seen, n=n: seen.scored[n].scores for n in range(len(base.scored))),
        ]
        rows, length = grid.ids.shape
        for source in sources:
            is_in_order = (own := source(base)).ndim > 2 or self._aim or not grid.is_turned
            if is_in_order and grid.laid_out(own) is not None:
                return source, True
            if own.ndim <= 2 and len(own) == rows != length and not self._aim:
                return lambda seen: source(seen).reshape(rows, 1, -1), False  # noqa: B023
        if base.last is None or grid.laid_out(base.last) is None:
            raise Unsupported("none of its results has a prediction for each token or row")
        return lambda seen: seen.last, True

    def _moved(self, seen: ExtraPass) -> Tensor:
        """How far each prediction is from that of the first pass, by row and position."""
        before, after = self._source(self._base), self._source(seen)
        if before.shape != after.shape:
            raise Unsupported("its results change their shape from call to call")
        if not self._has_positions:
            return moves(before, after).expand(self._grid.ids.shape)
        laid_out = self._grid.laid_out(moves(before, after)[..., None])
        assert laid_out is not None
        return self._grid.filled(laid_out[..., 0])

    def _pass(self, changes: Mapping[int, Tensor], pick: Pick | None = None) -> ExtraPass:
        marks = {
            number: (own.T if self._grids[number].is_turned else own).reshape(
                self._base.lookups[number].ids.shape
            )
            for number, own in changes.items()
        }
        self._passes += 1
        seen = rerun(self._model, self._call, marks, pick)
        if self._has_positions and self._grid.number in changes and not pick:
            self._sights.append((changes[self._grid.number], self._moved(seen) > _ROUNDING))
        return seen

    def _questions(self) -> dict[str, Question]:
        grid, live, named = self._grid, self._live, self._named
        (rows, length), questions = grid.ids.shape, {}
        pads = {n: grids.padding_of(own, named) for n, own in self._grids.items()}
        if pads := {n: own for n, own in pads.items() if own.any() and len(own) == rows}:
            padded = torch.stack([own.any(1) for own in pads.values()]).any(0)
            questions[PADDING] = Question(pads, live & padded[:, None])
        documents = grids.documents_of(grid, named)
        is_packed = documents[:, -1:] > 0
        first = is_packed & (documents == 0) & self._has_positions
        if first.any():
            questions[DOCUMENTS] = Question({grid.number: first}, live & is_packed & ~first)
        later = torch.zeros_like(live)
        if self._aim:
            # One row is left whole, and the others are cut at other places, the first one early.
            for row in range(rows - (rows > 2)):
                if places := (live & ~first)[row].nonzero().flatten().tolist():
                    share = 0.71 if rows == 1 else (0.15 + 0.618 * row) % 1
                    place = int(share * len(places))
                    place -= (
                        place > 0 and (places[place] + self._aim.shift) % 2 == 0
                    )  # a chunk's end
                    later[row, places[place] + self._aim.shift :] = True
            sees_none = torch.arange(length) + self._aim.shift <= (~later).sum(1, keepdim=True)
            still = live & sees_none & later.any(1, keepdim=True)
            questions[LATER] = Question({grid.number: later}, still)
        # Without targets or a mask, nothing says which of two dimensions holds the rows.
        if rows > 1 and (self._aim or not self._has_positions or "attention_mask" in named):
            changed = torch.zeros_like(live)
            changed[0] = True
            others = live.clone()
            others[0] = False
            questions[ROWS] = Question({grid.number: changed}, others)
        return {name: own for name, own in questions.items() if own.still.any()}

    def _together(self, questions: Mapping[str, Question]) -> Question:
        """All the changes in one. Those for later tokens do for other rows too."""
        own = [q for name, q in questions.items() if name != ROWS or LATER not in questions]
        changes: dict[int, Tensor] = {}
        for number, marks in (each for question in own for each in question.changes.items()):
            changes[number] = marks | changes.get(number, marks)
        still = self._live.clone()
        for name in questions.keys() & {DOCUMENTS, LATER} or questions.keys() & {ROWS}:
            marks = questions[name].changes[self._grid.number]
            still &= questions[name].still | ~marks.any(1, keepdim=True)
        if ROWS in questions and LATER not in questions:
            still[0] = False
        return Question(changes, still)

    def run(self) -> Influence:
        if not (questions := self._questions()):
            return Influence(passes=self._passes)
        together, leaks = self._together(questions), []
        moved = self._moved(self._pass(together.changes))
        if (moved[together.still] > _ROUNDING).any():
            leaks = [leak for each in questions.items() if (leak := self._ask(*each))]
        row = next((leak.row for leak in leaks), 0)
        return Influence(
            asked=tuple(questions),
            predictions=int(
                (together.still if self._has_positions else together.still.any(1)).sum()
            ),
            leaks=tuple(leaks),
            passes=self._passes,
            row=row,
            sights=tuple(
                Sight(
                    _places(changed[row]), _places(own[row]), _places(~own[row] & self._live[row])
                )
                for changed, own in self._sights
                if changed[row].any()
            ),
        )

    def _ask(self, name: str, question: Question) -> TokenLeak | None:
        moved = self._moved(self._pass(question.changes)) * question.still
        if not moved.max() > _ROUNDING:
            return None
        row, position = divmod(int(moved.argmax()), moved.shape[1])
        changes = question.changes
        if name != ROWS:  # or rows that mix would answer every question
            is_own = (torch.arange(len(moved)) == row)[:, None]
            changes = {number: marks & is_own for number, marks in changes.items()}
        leak = self._traced(name, changes, row, position)
        if name != LATER or self._aim is None:
            return leak
        # A model that reads both ways and gives back its input may be an autoencoder.
        is_unshifted, before = not self._aim.shift, ~question.changes[self._grid.number]
        may_encode = is_unshifted and bool((moved[before] > _ROUNDING).any())
        # Its own target alone. The earliest prediction has the fewest tokens to hide it among.
        earliest = divmod(int((self._live.T).flatten().long().argmax()), len(moved))[::-1]
        for spot in dict.fromkeys([(row, position), earliest]):
            target = torch.zeros_like(self._live)
            target[spot[0], spot[1] + self._aim.shift] = True
            if self._moved(self._pass(changes := {self._grid.number: target}))[spot] > _ROUNDING:
                own = self._traced(name, changes, *spot)
                if own and not own.excuse:
                    doubt = own.is_in_doubt or may_encode
                    return dataclasses.replace(
                        own, sees_its_target=True, is_unshifted=is_unshifted, is_in_doubt=doubt
                    )
        return leak

    def _traced(
        self, name: str, changes: Mapping[int, Tensor], row: int, position: int
    ) -> TokenLeak | None:
        """Follow a prediction that moved back to its first module, or find that it is rounding."""
        grid = self._grid

        def pick(tensor: Tensor) -> tuple[Tensor, bool] | None:
            own = grid.laid_out(tensor)
            if own is None and tensor.ndim == 3:  # a convolution has its channels first
                own = grid.laid_out(tensor.transpose(1, 2))
            if own is not None:
                return (own[row, position], True) if position < own.shape[1] else None
            is_of_rows = not self._has_positions and tensor.shape[:-1] == grid.ids.shape[:1]
            return (tensor[row], False) if is_of_rows else None

        before, after = self._pass({}, pick), self._pass(changes, pick)
        moved = float(self._moved(after)[row, position])
        if _JUMP * float(self._moved(before)[row, position]) > moved:
            raise Unsupported("it gives other results each time, on the same inputs and draws")
        limit = max(_ROUNDING, self._base.epsilon)
        trail, is_sudden = _first_to_move(before.trails, after.trails, limit)
        if not is_sudden or (trail is None and moved <= limit):
            return None
        excuse = ""
        if trail and trail.is_routed:
            excuse = "tokens may compete for a route or share a scale"
        elif name == ROWS and not (trail and trail.has_positions):
            excuse = "it may compare them on purpose, as a contrastive loss does"
        module = trail.module if trail else ""
        doubt = self._is_in_doubt(name)
        return TokenLeak(name, row, position, moved, module, is_in_doubt=doubt, excuse=excuse)

    def _is_in_doubt(self, name: str) -> bool:
        if name == DOCUMENTS:
            return any("mask" in key and own.ndim > 2 for key, own in self._named.items())
        table = self._base.lookups[self._grid.number].table
        again = any(own.table == table for own in self._base.lookups[self._grid.number + 1 :])
        return name == LATER and again and self._aim is not None and self._aim.term is None


def _first_to_move(
    before: Sequence[Trail], after: Sequence[Trail], limit: float
) -> tuple[Trail | None, bool]:
    """The first that moves by more than rounding, and whether it does so all at once."""
    largest, is_routed = 0.0, False
    for one, other in zip(before, after):
        is_routed |= other.is_routed and largest > 0  # by which rounding may flip a choice
        if (one.module, one.numbers.shape) != (other.module, other.numbers.shape):
            return other._replace(is_routed=True), True
        if (moved := float(moves(one.numbers, other.numbers))) > limit:
            own = other._replace(is_routed=is_routed or other.is_routed)
            return own, moved > _JUMP * largest
        largest = max(largest, moved)
    return None, not largest


def _places(marks: Tensor) -> tuple[int, ...]:
    return tuple(marks.nonzero().flatten().tolist())
