"""What the parts of a follower share: their host, and what each thread is in the middle of."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass
from typing import Any, Callable, Iterator

from truestep.capture.pieces.flow import Flow
from truestep.capture.pieces.functions import FunctionCall
from truestep.capture.pieces.piece import PieceTaker, Place
from truestep.capture.pieces.repeats import Repeats, Stretch
from truestep.capture.tape.slots import NameOf


@dataclass(frozen=True)
class Host:
    """What a follower needs of the process that it runs in."""

    judge: PieceTaker
    name_of: NameOf
    place: Callable[[], Place]
    memory: int
    """The bytes that judging one piece may take."""
    broke: Callable[[Exception], None] | None = None
    """Takes an error of truestep's own, which then does not reach the model."""
    judges_operators: bool = True
    only_observes: bool = False
    """Whether the job must go on as if it were alone: no collective, and none of its own code."""


class _Doing(threading.local):
    def __init__(self) -> None:
        self.is_paused = self.is_unpacking = False
        self.place: Place | None = None
        """The node of a graph that is being interpreted."""
        self.traced_function = ""
        """The name of the function for which that node stands."""
        self.pending: Callable[[], None] | None = None
        """What is left to do once autograd has given the last call's results their node."""
        self.functions = 0
        self.function: FunctionCall | None = None
        self.stretches: list[Stretch] = []
        """The reentrant recomputes whose first run is under way."""
        self.hooked: list[Stretch] = []
        """The stretches whose saved tensors go through hooks."""
        self.again: Stretch | None = None
        self.called: set[tuple[Any, ...]] | None = None
        """What the running backward pass of a function has called."""


class Pause:
    """A context manager, as a class since it is entered several times for every operator."""

    def __init__(self, thread: _Doing, broke: Callable[[Exception], None] | None) -> None:
        self._thread, self._broke = thread, broke

    def __enter__(self) -> None:
        self._before, self._thread.is_paused = self._thread.is_paused, True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._thread.is_paused = self._before
        if self._broke and isinstance(error, Exception):
            self._broke(error)
            return True
        return False


class FollowerContext:
    def __init__(self, host: Host) -> None:
        self.host, self.thread = host, _Doing()
        self.flow = Flow(host.name_of)
        self.repeats = Repeats(self.flow)
        self.is_partial = False
        """Whether the running backward pass leaves out the gradients that were not asked for."""
        self.is_resting = False
        """Whether the host has stopped following passes for now, on every thread."""

    def paused(self) -> Pause:
        """Leave what happens in here out of every pass."""
        return Pause(self.thread, None)

    @contextlib.contextmanager
    def unpaused(self) -> Iterator[None]:
        before, self.thread.is_paused = self.thread.is_paused, False
        try:
            yield
        finally:
            self.thread.is_paused = before

    def aside(self) -> Pause:
        """Do truestep's own work, which is no part of any pass, and whose errors go to the host."""
        return Pause(self.thread, self.host.broke)

    def place(self) -> Place:
        return self.thread.place or self.host.place()

    def settle(self) -> None:
        if pending := self.thread.pending:
            self.thread.pending = None
            with self.aside():
                pending()
