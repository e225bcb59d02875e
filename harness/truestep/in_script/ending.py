"""Deciding when a script has shown enough, and holding it still where it can safely be ended."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import re
import signal
import sys
import threading
import time
from types import FrameType
from typing import NoReturn

from truestep.in_script.format import Step
from truestep.in_script.journal import Journal
from truestep.protocol.channel import Channel
from truestep.protocol.watched import MOST_IDLE_STEPS, MOST_PASSES

_ORPHAN_SECONDS = 60
_LOOK_SECONDS = 0.25
_MOST_WAITED_STEPS = 8
"""For an optimizer that steps less often than the others, as a generator's may."""
_SAVING = re.compile(r"(^|_)(save|write_data|write_checkpoint)(_|$)", re.IGNORECASE)
_SAVE_SECONDS = 600
_TRAINING_FRAMES: dict[int, FrameType] = {}


class Ending:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._updates: collections.Counter[frozenset[str]] = collections.Counter()
        self._idle = self._waited = self._passes_at_step = 0
        self._has_enough = False
        self._thread: threading.Thread | None = None

    def count(self, step: Step | None) -> None:
        """By the weights, since a script may build its optimizer anew."""
        journal, wanted = self._journal, self._journal.settings.steps
        if step is None:
            self._updates[frozenset()] += 1
        elif not step.is_skipped and any(
            step.groups[held.group].get("lr") != 0 for held in step.held.values()
        ):
            self._updates[frozenset(step.held)] += 1
        else:
            self._idle += 1
        journal.updates = max(self._updates.values(), default=0)
        self._passes_at_step = journal.passes
        if journal.updates >= wanted + journal.settings.one_more:
            self._waited += 1
            is_waiting = journal.idle_optimizers and self._waited <= _MOST_WAITED_STEPS
            self._has_enough = journal.settings.one_more or not is_waiting
        self._has_enough |= self._idle >= MOST_IDLE_STEPS

    @property
    def has_enough(self) -> bool:
        return self._has_enough or self._journal.passes - self._passes_at_step >= MOST_PASSES

    @property
    def is_overdue(self) -> bool:
        """It steps on and on, and calls neither a model nor a backward pass."""
        return self._waited + self._idle > MOST_IDLE_STEPS + _MOST_WAITED_STEPS

    def listen(self) -> None:
        """From now on, the script also ends when truestep asks, or is gone."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._listen, daemon=True, name="truestep")
            self._thread.start()

    def _listen(self) -> None:
        channel, beat, heard = Channel(self._journal.root), None, time.monotonic()
        while channel.folder.exists() and time.monotonic() - heard < _ORPHAN_SECONDS:
            with contextlib.suppress(OSError):
                names = channel.names()
                if (latest := channel.get("heartbeat")) != beat:
                    beat, heard = latest, time.monotonic()
                if "end" in names and not is_saving():
                    self._say_parked()
            time.sleep(_LOOK_SECONDS)
        _wait_for_saves()
        os._exit(1)

    def _say_parked(self) -> None:
        with contextlib.suppress(OSError):
            (self._journal.folder / "parked").touch()

    def park(self) -> NoReturn:
        self.listen()
        _wait_for_saves()
        handlers = [ref() for ref in logging._handlerList]  # type: ignore[attr-defined]
        for stream in (sys.stdout, sys.stderr, *handlers):
            with contextlib.suppress(Exception):
                stream.flush()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a script may save when it gets one
        self._say_parked()
        while True:
            with contextlib.suppress(Exception):  # such as a data loader's, for its ended workers
                time.sleep(1)


def is_saving(frame: FrameType | None = None) -> bool:
    """Whether a function of that sort runs below this frame, or else in any other thread."""
    others = {**sys._current_frames(), threading.get_ident(): None}
    for each in [frame] if frame else others.values():
        while each is not None:
            if _SAVING.search(each.f_code.co_name) and not _is_ours_or_idle(each):
                return True
            each = each.f_back
    return False


def _is_ours_or_idle(frame: FrameType) -> bool:
    """A function that holds the whole of the training, such as `train_and_save`, is no save."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("truestep.") or id(frame) in _TRAINING_FRAMES


def note_training_frames() -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _SAVING.search(frame.f_code.co_name):
            _TRAINING_FRAMES[id(frame)] = frame
        frame = frame.f_back


def _wait_for_saves() -> None:
    began = time.monotonic()
    while is_saving() and time.monotonic() - began < _SAVE_SECONDS:
        time.sleep(_LOOK_SECONDS)
