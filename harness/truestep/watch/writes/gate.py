"""The one way by which a script's paths reach the disk: through the overlay, unless it is off."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import stat
from typing import Any, Iterator

from truestep.watch.writes.overlay import Entry, Overlay, fail
from truestep.watch.writes.saves import Saves


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


class Gate:
    def __init__(self, overlay: Overlay, saves: Saves, diverts: bool) -> None:
        self.overlay, self.saves, self.diverts = overlay, saves, diverts
        self.folders: dict[int, tuple[str, str]] = {}
        """By descriptor, where an opened folder lies and what the script calls it."""

    def entry(self, path: Any, follow: bool = True, folder: int | None = None) -> Entry:
        """`folder` is the descriptor that a relative path starts from."""
        if isinstance(path, int):
            path, folder = os.curdir, path
        if not (text := os.fsdecode(path)):
            fail(errno.ENOENT)
        if "\0" in text:
            raise ValueError("embedded null byte")
        if os.path.isabs(text):
            return self.overlay.find(text, follow)
        start = posix.getcwd() if folder is None else posix.readlink(f"/proc/self/fd/{folder}")
        where, name = self.folders.get(-1 if folder is None else folder, ("", ""))
        name = name if where == start else self.overlay.named(start)
        entry = self.overlay.find(os.path.join(name, text), follow)
        return entry if name == start else entry._replace(is_plain=False)

    def for_reading(self, path: Any, follow: bool = True, folder: int | None = None) -> Any:
        """The path itself, wherever that reaches the right file."""
        if not is_path(path) or self.overlay.is_empty:
            return path
        entry = self.entry(path, follow, folder)
        return path if entry.is_plain else self.overlay.actual(entry)

    def to_work_in(self, path: Any) -> Any:
        """The folder to enter. Only the layer's own path tells what a renamed one is called now."""
        entry = self.entry(path)
        if entry.real == entry.path or not stat.S_ISDIR(entry.mode):
            return self.overlay.actual(entry)
        return self.in_layer(entry)

    def in_layer(self, folder: Entry) -> str:
        os.makedirs(self.overlay.layer + folder.path, exist_ok=True)
        return self.overlay.layer + folder.path

    def real_path(self, path: Any, follow: bool) -> str:
        """What the kernel would reach by this path, if that exists."""
        try:
            descriptor = posix.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        except OSError:
            return ""
        try:
            real = posix.readlink(f"/proc/self/fd/{descriptor}")
        finally:
            posix.close(descriptor)
        return real if os.path.isabs(real) and posix.access(real, os.F_OK) else ""

    def for_writing(self, path: Any, flags: int, folder: int | None = None) -> tuple[Any, bool]:
        """The path to open with `flags`, and whether a half-written file there would matter."""
        entry = self.entry(path, not flags & (os.O_EXCL | os.O_NOFOLLOW), folder)
        if entry.is_outside:
            return path if entry.is_plain else entry.path, False
        if entry.mode and flags & os.O_EXCL and flags & os.O_CREAT:
            fail(errno.EEXIST)
        if not (entry.mode or flags & os.O_CREAT):
            fail(errno.ENOENT)
        is_file = not entry.mode or stat.S_ISREG(entry.mode)
        if matters := is_file and not self.overlay.places.is_temporary(entry.path):
            self.saves.begin()
        if not self.diverts:
            return path, matters
        return self.overlay.for_writing(entry, keeps=not flags & os.O_TRUNC), matters


@contextlib.contextmanager
def naming(path: Any, other: Any = None) -> Iterator[None]:
    """An error names the paths as the script gave them."""
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(path) if is_path(path) else path
        if other is not None:
            error.filename2 = os.fspath(other)
        raise
