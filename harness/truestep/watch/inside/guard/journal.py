"""A guarded process's files: a folder for each look, and a pulse."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import traceback
from pathlib import Path
from typing import Sequence

from truestep.capture.script.journal import Journal
from truestep.codec import encode
from truestep.protocol.channel import Channel
from truestep.protocol.guarded import OPEN, PULSE_BYTES, SAVES, STEPS, Look, Pulse
from truestep.protocol.saved import SavedFile
from truestep.protocol.watched import WatchSettings

_MOST_TRACEBACKS = 8


class LookJournal(Journal):
    def __init__(self, root: Path, settings: WatchSettings) -> None:
        super().__init__(root, settings)
        self._look: Path | None = None
        self._saves: Path | None = None
        self._numbers, self._tracebacks = itertools.count(), 0
        self._pulse, self._guarded_to = Pulse(), 0
        self._lasting: dict[str, str] = {}
        """By link, why it could not be judged even before the first look."""
        self._saved_at = 0
        self._lost: OSError | None = None
        """Why a part of the open look could not be written."""

    @property
    def folder(self) -> Path:
        return self._look or self.home

    @property
    def is_stuck(self) -> bool:
        """Whether looks cannot be written, as on a full disk."""
        return bool(self._pulse.unguarded_from)

    def waiting(self) -> int:
        """How many looks are not yet judged."""
        with contextlib.suppress(OSError):
            return sum(name.startswith("look") for name in os.listdir(self.home))
        return 0

    def broke(self, links: Sequence[str], error: Exception) -> None:
        self._lost = error if isinstance(error, OSError) else self._lost
        super().broke(links, error)

    def show(self, error: Exception) -> None:
        """The job's output is its own."""
        self._tracebacks += 1
        with contextlib.suppress(OSError):
            if self._tracebacks <= _MOST_TRACEBACKS:
                with (self.root / "recorder.log").open("a", encoding="utf-8") as log:
                    traceback.print_exception(type(error), error, error.__traceback__, file=log)

    def _made(self, look: Look) -> Path:
        (folder := self.home / f"look{next(self._numbers)}{OPEN}").mkdir()
        Channel(folder).put("look", encode(look))
        return folder

    def open_look(self, look: Look) -> bool:
        """Return whether its folder could be made."""
        if self._home is None:
            self._lasting = dict(self.unjudged)
            self.write_process()
            self.write_pulse(0.0)
        self._lost = None
        try:
            self._look = self._made(look)
        except OSError as error:
            self._lose(error)
        return self._look is not None

    def close_look(self, look: Look) -> None:
        folder, self._look = self._look, None
        try:
            if folder and not self._lost:
                self._close(folder, look)
                if look.kind == STEPS:  # the last look is small, and makes up for no lost steps
                    self._guarded_to, self._pulse = self.steps, Pulse(self.steps, self._pulse.spent)
        except OSError as error:
            self._lost = error
        if self._lost:
            self._lose(self._lost)
        self.unjudged = dict(self._lasting)
        self.write_process()

    def _close(self, folder: Path, look: Look) -> None:
        Channel(folder).put("look", encode(look))
        Channel(folder).put("process", encode(self.process()))
        folder.rename(folder.with_suffix(""))

    def _lose(self, error: OSError) -> None:
        """Give the disk back, which the job may need."""
        for folder in self._home.glob(f"*{OPEN}") if self._home else ():
            shutil.rmtree(folder, ignore_errors=True)
        self._saves = None
        self.give_up(f"the record cannot be written ({error.strerror})")

    def give_up(self, why: str) -> None:
        since = self._pulse.unguarded_from or self._guarded_to + 1
        self._pulse = Pulse(self.steps, self._pulse.spent, since, why[: PULSE_BYTES // 8])
        self.write_pulse(self._pulse.spent)

    def write_pulse(self, spent: float) -> None:
        self._pulse = dataclasses.replace(self._pulse, steps=self.steps, spent=round(spent, 5))
        text = json.dumps(vars(self._pulse)).ljust(PULSE_BYTES).encode()
        with contextlib.suppress(OSError):
            descriptor = os.open(self.home / "pulse", os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(descriptor, text)
            finally:
                os.close(descriptor)

    def write_save(self, record: SavedFile) -> None:
        """The files of one step are a look of their own, since a save may come at any time."""
        if self._saves is None:
            self._saves, self._saved_at = self._made(Look(SAVES, self.steps, ("save",))), self.steps
            Channel(self._saves).put("process", encode(self.process()))
        self._files_saved += 1
        self.write_to(self._saves, f"save{self._files_saved}", record, {})

    def close_saves(self) -> None:
        if folder := self._saves:
            self._saves = None
            with contextlib.suppress(OSError):
                self._close(folder, Look(SAVES, self._saved_at, ("save",)))
