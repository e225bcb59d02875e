"""Deciding when a script has shown enough, and holding it still where it can safely be ended."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import logging
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from truestep.capture.script.journal import Journal
from truestep.protocol.channel import Channel
from truestep.protocol.observed import OptimizerCall
from truestep.protocol.watched import MOST_IDLE_STEPS, MOST_PASSES
from truestep.watch.writes.saves import END, is_saving, note_parked

_ORPHAN_SECONDS = 60
_LOOK_SECONDS = 0.25
_MOST_WAITED_STEPS = 8
"""Extra steps to wait for an optimizer that steps less often, as a generator's may."""
_SAVE_SECONDS = 600


class Ending:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._updates: collections.Counter[frozenset[str]] = collections.Counter()
        self._idle = self._waited = self._passes_at_step = 0
        self._has_enough = self.is_asked = False
        self._thread: threading.Thread | None = None
        self.deadline = math.inf
        """When the process counts as parked all the same, should it wait for a rank in vain."""

    def count(self, step: OptimizerCall | None) -> None:
        """Count a step by its weights, since a script may build its optimizer anew."""
        journal, wanted = self._journal, self._journal.settings.steps
        if step is None:
            self._updates[frozenset()] += 1
        elif is_an_update(step):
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
        is_stuck = self._journal.passes - self._passes_at_step >= MOST_PASSES
        return self._has_enough or self.is_asked or is_stuck

    @property
    def is_overdue(self) -> bool:
        """Whether the script steps on and on, and calls neither a model nor a backward pass."""
        return self._waited + self._idle > MOST_IDLE_STEPS + _MOST_WAITED_STEPS

    def listen(self) -> None:
        """From now on, the script also ends when truestep asks, or is gone."""
        if self._thread is None:
            with contextlib.suppress(OSError):
                _report_exit(self._journal.folder / "exit")
            self._thread = threading.Thread(target=self._listen, daemon=True, name="truestep")
            self._thread.start()

    def _listen(self) -> None:
        channel, beat, heard = Channel(self._journal.root), None, time.monotonic()
        while channel.folder.exists() and time.monotonic() - heard < _ORPHAN_SECONDS:
            with contextlib.suppress(OSError):
                names = channel.names()
                if (latest := channel.get("heartbeat")) != beat:
                    beat, heard = latest, time.monotonic()
                self.is_asked = END in names
                if time.monotonic() > self.deadline:
                    (self._journal.folder / "parked").touch()
            time.sleep(_LOOK_SECONDS)
        _wait_for_saves()
        os._exit(1)

    def park(self) -> NoReturn:
        self.listen()
        _wait_for_saves()
        handlers = [ref() for ref in logging._handlerList]  # type: ignore[attr-defined]
        for stream in (sys.stdout, sys.stderr, *handlers):
            with contextlib.suppress(Exception):
                stream.flush()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a script may save when it gets one
        note_parked()
        with contextlib.suppress(OSError):
            (self._journal.folder / "parked").touch()
        while True:
            with contextlib.suppress(Exception):  # such as a data loader's, for its ended workers
                time.sleep(1)


def is_an_update(step: OptimizerCall) -> bool:
    rates = (step.groups[held.group].get("lr") for held in step.held.values())
    return not step.is_skipped and any(rate != 0 for rate in rates)


def _report_exit(file: Path) -> None:
    """Have this process write its status as it ends, since a shell or a pipe may hide that.

    Python does not tell its own exit handlers the status. The C library's get it, together with
    one pointer, and those are just the arguments of `fputc`.
    """
    libc, descriptor = ctypes.CDLL(None), os.open(file, os.O_WRONLY | os.O_CREAT)
    libc.fdopen.restype = ctypes.c_void_p
    libc.on_exit(libc.fputc, ctypes.c_void_p(libc.fdopen(descriptor, b"w")))
    real_exit, real_hook, trainer = os._exit, threading.excepthook, threading.current_thread()

    def report(status: int) -> None:
        with contextlib.suppress(OSError):
            os.write(descriptor, bytes([status % 256]))

    def exit_at_once(status: int) -> NoReturn:
        report(status)
        real_exit(status)

    def thread_raised(error: Any) -> None:
        if error.thread is trainer and error.exc_type is not SystemExit:
            report(1)
        real_hook(error)

    os._exit, threading.excepthook = exit_at_once, thread_raised
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, descriptor, inheritable=False))


def _wait_for_saves() -> None:
    began = time.monotonic()
    while is_saving() and time.monotonic() - began < _SAVE_SECONDS:
        time.sleep(_LOOK_SECONDS)
