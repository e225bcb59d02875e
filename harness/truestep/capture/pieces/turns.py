"""Choosing the calls to judge: one of each kind in a step, and another of it in the next."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from typing import Hashable

from truestep.capture.pieces.piece import CHEAP_ELEMENTS

_MOST_SPARE_CALLS = 64
_TURNS_OF_AN_OPERATOR = 3
_OPERATORS_OF_A_LOOK, _MOST_KINDS = 2, 4096


@dataclass
class Kind:
    """The calls that run the same code. Each is known by its number within a pass."""

    name: str
    calls: int = 0
    most_calls: int = 0
    turns: int = 0
    has_had_its_turn: bool = False
    done: set[int] = field(default_factory=set)
    odd: set[int] = field(default_factory=set)
    """The calls that wait to be judged, since their backward pass ran other code than the rest."""
    owed: set[int] = field(default_factory=set)
    """Those of `odd` that stood out from the start, which nothing else stands for."""
    backwards: dict[int, Hashable] = field(default_factory=dict)
    """For each call whose backward pass has run in this pass, what that pass called."""
    shown: set[int] = field(default_factory=set)
    """The chosen calls among `backwards`."""
    was_shown: bool = False
    is_in_use: bool = False
    """Whether it is an operator's, and was called since the last look began."""

    def judged(self, number: int) -> None:
        self.done.add(number)
        self.odd.discard(number)
        self.owed.discard(number)


class Turns:
    def __init__(self) -> None:
        self._kinds: dict[Hashable, Kind] = {}
        self._spare_calls = self._spare_elements = 0
        self._most_spare_calls, self._operators_left = _MOST_SPARE_CALLS, math.inf

    def count(self, key: Hashable, name: str) -> tuple[Kind, int]:
        """Count a call, and return its kind and its number."""
        kind = self._kinds.get(key) or self._kinds.setdefault(key, Kind(name))
        kind.calls += 1
        return kind, kind.calls - 1

    def takes_operator(self, kind: Kind, number: int) -> bool:
        """Whether to judge a call of one of torch's operators, whose formula never changes."""
        kind.is_in_use = True
        most = _TURNS_OF_AN_OPERATOR if self._most_spare_calls else 1
        is_taken = self._operators_left > 0 and kind.turns < most
        is_taken = is_taken and self._takes(kind, number, repeats=True)
        self._operators_left -= is_taken
        return is_taken

    def takes_function(self, kind: Kind, number: int, elements: int) -> bool:
        """Whether to judge a call with a backward pass of its own. Small ones all are."""
        if self._takes(kind, number, repeats=elements <= CHEAP_ELEMENTS) or number in kind.odd:
            return True
        if self._spare_calls < self._most_spare_calls:
            is_cheap = self._spare_elements + elements <= CHEAP_ELEMENTS
            self._spare_calls += is_cheap
            self._spare_elements += elements * is_cheap
            return is_cheap
        return False

    def _takes(self, kind: Kind, number: int, repeats: bool) -> bool:
        is_round_over = len(kind.done) >= kind.most_calls
        if kind.has_had_its_turn or (number in kind.done and not (repeats and is_round_over)):
            return False
        kind.has_had_its_turn, kind.turns = True, kind.turns + 1
        return True

    def end_pass(self) -> dict[str, int]:
        """Return, by name, how many calls nothing that was judged so far stands for."""
        owed: collections.Counter[str] = collections.Counter()
        for kind in self._kinds.values():
            known = {kind.backwards[number] for number in kind.shown}
            for number, code in sorted(kind.backwards.items()):
                if code not in known and (kind.shown or not kind.was_shown):
                    known.add(code)
                    if number not in kind.done:
                        kind.odd.add(number)
                        kind.owed.update([number] * (not kind.was_shown))
            kind.was_shown |= bool(kind.shown)
            kind.most_calls = max(kind.most_calls, kind.calls)
            kind.calls, kind.backwards, kind.shown = 0, {}, set()
            owed[kind.name] += len(kind.owed)
        return dict(+owed)

    def begin_look(self) -> None:
        """Go on with the rounds for ever, with no spare calls and few of torch's own operators."""
        if len(self._kinds) > _MOST_KINDS:  # each length of a text makes new ones
            self._kinds = {}
        self._most_spare_calls, self._operators_left = 0, _OPERATORS_OF_A_LOOK
        kinds = self._kinds.values()
        is_round_over = all(kind.turns for kind in kinds if kind.is_in_use)
        for kind in kinds:
            kind.turns, kind.is_in_use = 0 if is_round_over else kind.turns, False
            if len(kind.done) >= kind.most_calls:
                kind.done.clear()

    def begin_step(self) -> None:
        self._spare_calls = self._spare_elements = 0
        for kind in self._kinds.values():
            kind.has_had_its_turn = False
