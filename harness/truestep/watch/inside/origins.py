"""Where in a script an operator is called, or was called that the backward pass has reached."""

from __future__ import annotations

from typing import Any, Callable

import torch

from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.piece import Place
from truestep.capture.script.journal import is_in_backward

_next_number: Callable[[], int] | None = getattr(torch._C._autograd, "_get_sequence_nr", None)


def latest_node() -> int | None:
    """The number of the node of the operator that is being called, if it has one."""
    return _next_number() - 1 if _next_number and torch.is_grad_enabled() else None


class Origins:
    """The module and the line of each differentiated call of a step, by the number of its node."""

    def __init__(self, follower: Follower, is_in_a_module: Callable[[], bool]) -> None:
        self._follower, self._is_in_a_module = follower, is_in_a_module
        self._places: dict[int, Place] = {}

    def note(self, node: int) -> None:
        self._places.setdefault(node, self._follower.place())

    def note_function(self) -> None:
        """A custom function is about to be called, which may call no operator at all."""
        if _next_number:
            self.note(_next_number())

    def clear(self) -> None:
        self._places.clear()

    def _of(self, node: Any) -> Place:
        return self._places.get(node._sequence_nr(), Place()) if _next_number else Place()

    def line_of(self, node: Any) -> str:
        return self._of(node).line

    def where(self) -> str:
        """The place of the operator that runs now, in words."""
        place = self._follower.place()
        node = torch._C._current_autograd_node() if is_in_backward() else None
        if node is None or self._follower.thread.place:
            return str(place)
        place = place if self._is_in_a_module() else self._of(node)
        return f"the backward pass of {str(place) or node.name()}"
