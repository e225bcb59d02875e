"""Knowing when a process is inside a save, so that it is never ended there.

A process that writes keeps a file `writer.*` in the command's folder, with its `Writer`. Once the
watcher has put `end` there, it says when it is done. Once the watcher has put `still`, no process
begins another write.
"""

from __future__ import annotations

import _io
import _thread
import contextlib
import json
import os
import posix
import re
import sys
import time
import weakref
from types import FrameType
from typing import IO, Any, Iterator, NamedTuple, NoReturn

END, STILL, WRITER, REFUSAL = "end", "still", "writer.", "refusal"
_SAVING = re.compile(r"(^|_)(save|write_data|write_checkpoint)(_|$)", re.IGNORECASE)
_LOOK_SECONDS = 0.1
_PAUSE_SECONDS = 1
"""The longest pause between two files of one save, or two pieces of a text."""
_STALL_SECONDS = 30
"""The longest pause within a binary file, or within a function whose name says that it saves."""
_GRACE_SECONDS = 10
"""After `end`, for how long a log may go on and any function may open another file."""
_TRAINING_FRAMES: dict[int, FrameType] = {}
_PARKED_THREADS: set[int] = set()


class Writer(NamedTuple):
    host: str
    pid: int
    is_busy: bool
    unfinished: list[str]
    """The files that would be half-written if it were ended now."""


class _OpenFile(NamedTuple):
    path: str
    changed: float
    thread: int
    is_log: bool
    """The file is a text, or is appended to, so that any beginning of it is of use."""

    @classmethod
    def of(cls, descriptor: int, thread: int, is_log: bool) -> _OpenFile:
        path = posix.readlink(f"/proc/self/fd/{descriptor}")
        return cls(path, posix.fstat(descriptor).st_mtime, thread, is_log)


class Saves:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = _thread.RLock()
        self._files: weakref.WeakKeyDictionary[IO[Any], int] = weakref.WeakKeyDictionary()
        """The files that Python has opened for writing, each with the thread that did."""
        self._native: list[str] = []
        """The files that a native call is writing right now."""
        self._held: dict[str, int] = {}
        """The files that such a call may have left open, each with its thread."""
        self._began: dict[int, float] = {}
        """By thread, when it last began a write."""
        self._asked: float | None = None
        self._told: Writer | None = None
        self._name = os.path.join(self._folder, f"{WRITER}{os.urandom(8).hex()}")

    def begin(self) -> None:
        """Call this before a file is changed. It never returns if that comes too late."""
        if self._is_past_grace() and not is_saving(sys._getframe()):
            self.stand_still()
        with self._lock:
            if self._told is None:
                with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                    _thread.start_new_thread(self._listen, ())
            self._began[_thread.get_ident()] = time.time()
            self._tell(is_busy=True)
        if posix.access(os.path.join(self._folder, STILL), os.F_OK):
            self.stand_still()

    def follow(self, file: IO[Any]) -> None:
        with self._lock:
            self._files[file] = _thread.get_ident()
            self._tell(is_busy=True)

    @contextlib.contextmanager
    def natively(self, path: str) -> Iterator[None]:
        """Native code writes this file, and may hold the interpreter's lock all the while."""
        with self._lock:
            self._native.append(path)
            self._tell(is_busy=True)
        try:
            yield
        finally:
            with self._lock:
                self._native.remove(path)
                self._held[path] = _thread.get_ident()
                self._began[_thread.get_ident()] = time.time()
                self._tell(is_busy=True)

    def refuse(self, what: str) -> NoReturn:
        """Have the watcher end the command, since it was about to do `what`."""
        self._put(os.path.join(self._folder, REFUSAL), what)
        self.stand_still()

    def stand_still(self) -> NoReturn:
        note_parked()
        while posix.access(self._folder, os.F_OK):
            with contextlib.suppress(Exception):
                time.sleep(_LOOK_SECONDS)
        posix._exit(1)

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            posix.unlink(self._name)

    def _is_past_grace(self) -> bool:
        return self._asked is not None and time.time() - self._asked > _GRACE_SECONDS

    def _listen(self) -> None:
        with contextlib.suppress(OSError):  # the watcher has gone
            while True:
                time.sleep(_LOOK_SECONDS)
                if self._asked is None and END in posix.listdir(self._folder):
                    self._asked = time.time()
                with self._lock:
                    is_busy = self._asked is None or self._is_busy()
                    if not is_busy and self._told and self._told.is_busy:
                        self._flush()
                    self._tell(is_busy)
                posix.utime(self._name)

    def _is_busy(self) -> bool:
        if self._told and not self._told.is_busy:
            return False  # until the next `begin`, or the flush would count as a write
        now, pause = time.time(), _STALL_SECONDS if is_saving() else _PAUSE_SECONDS
        if any(now - at < pause for own, at in self._began.items() if own not in _PARKED_THREADS):
            return True
        for file in list(self._open_files()):
            is_save = not (file.is_log or file.thread in _PARKED_THREADS)
            is_growing = now - file.changed < (_STALL_SECONDS if is_save else _PAUSE_SECONDS)
            if is_growing and not (file.is_log and self._is_past_grace()):
                return True
        return bool(self._native)

    def _open_files(self) -> Iterator[_OpenFile]:
        for file, thread in list(self._files.items()):
            with contextlib.suppress(ValueError, OSError):  # it is closed
                is_log = isinstance(file, _io.TextIOWrapper) or "a" in file.mode
                yield _OpenFile.of(file.fileno(), thread, is_log)
        held, self._held = self._held, {}
        for descriptor in posix.listdir("/proc/self/fd") if held else ():
            with contextlib.suppress(OSError):
                if (path := posix.readlink(f"/proc/self/fd/{descriptor}")) in held:
                    self._held[path] = held[path]
                    yield _OpenFile.of(int(descriptor), held[path], is_log=False)

    def _flush(self) -> None:
        for file in list(self._files):
            with contextlib.suppress(ValueError, OSError, RuntimeError):
                file.flush()

    def _tell(self, is_busy: bool) -> None:
        files = (file.path for file in self._open_files() if is_busy or not file.is_log)
        unfinished = [*self._native, *files]
        writer = Writer(posix.uname().nodename, posix.getpid(), is_busy, unfinished)
        if writer != self._told:
            self._told = writer
            self._put(self._name, json.dumps(writer))

    def _put(self, path: str, text: str) -> None:
        draft = os.path.join(self._folder, f".{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):  # a full disk must not end the script here
            with _io.open(draft, "wb") as file:
                file.write(os.fsencode(text))
            posix.rename(draft, path)


def is_saving(frame: FrameType | None = None) -> bool:
    """Whether a function that saves runs below this frame, or else in any other thread."""
    others = {**sys._current_frames(), _thread.get_ident(): None}
    going = [own for thread, own in others.items() if thread not in _PARKED_THREADS]
    for each in [frame] if frame else going:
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


def note_parked() -> None:
    """This thread will never write again."""
    _PARKED_THREADS.add(_thread.get_ident())
