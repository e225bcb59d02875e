"""The files as a watched script sees them: the real ones, under a layer that takes its writes.

The layer is a tree in the store, with each written file at its absolute path. A mark beside a name
there says what lies under that name: nothing, once the script has removed it, or another real path,
once it has renamed one. So no real file moves, and no folder is copied. All state is in the store,
which the processes of a command share.

This module calls `posix`, since the functions of `os` lead back here.
"""

from __future__ import annotations

import _io
import contextlib
import errno
import os
import posix
import stat
from typing import Callable, NamedTuple, NoReturn

from truestep.watch.writes.places import Places, is_like_a_checkpoint

LAYER, SHOWN = "layer", "shown"
MARK = ".ts~"
GONE = "gone"
_MOST_COPIED = 1 << 30
_MOST_LINKS = 40


class Entry(NamedTuple):
    path: str
    """The path as the script would name it, with links resolved."""
    real: str | None
    """The real path that lies under this name."""
    real_mode: int = 0
    layer_mode: int = 0
    is_plain: bool = True
    """The script's own words reach this entry without the layer."""
    is_outside: bool = False
    """The path belongs to the kernel or to truestep, and was not looked up."""

    @property
    def mode(self) -> int:
        return self.layer_mode or self.real_mode


class Overlay:
    def __init__(self, store: str, places: Places, refuse: Callable[[str], NoReturn]) -> None:
        """The store lies in truestep's folder for the run, which the layer leaves alone."""
        self.layer, self._shown = os.path.join(store, LAYER), os.path.join(store, SHOWN)
        self.run, self.places, self._refuse = os.path.dirname(store), places, refuse

    # Looking.

    @property
    def is_empty(self) -> bool:
        return not posix.access(self.layer, os.F_OK)

    def named(self, path: str) -> str:
        """The script's name for a path that the kernel gave."""
        is_in_layer = (path + os.sep).startswith(self.layer + os.sep)
        return path[len(self.layer) :] or os.sep if is_in_layer else path

    def find(self, path: str, follow: bool = True) -> Entry:
        """Look up an absolute path, of which only the last name may be missing."""
        if path.startswith(self.run + os.sep) and os.pardir not in path:
            return Entry(path, path, is_outside=True)
        trail = [Entry(os.sep, os.sep, stat.S_IFDIR, _mode(self.layer))]
        waiting, links, is_plain = path.split(os.sep)[::-1], 0, True
        while waiting:
            if (name := waiting.pop()) in ("", os.curdir):
                continue
            if not stat.S_ISDIR(trail[-1].mode):
                fail(errno.ENOTDIR if trail[-1].mode else errno.ENOENT)
            if name == os.pardir:
                trail = trail[:-1] or trail
                continue
            entry = self.child(trail[-1], name)
            if entry.path in ("/proc", "/sys", self.run):
                whole = os.sep.join([entry.path, *waiting[::-1]])
                return Entry(whole, whole, is_plain=is_plain, is_outside=True)
            is_plain &= self.actual(entry) == entry.path
            if stat.S_ISLNK(entry.mode) and (follow or any(waiting)):
                if (links := links + 1) > _MOST_LINKS:
                    fail(errno.ELOOP)
                target = posix.readlink(self.actual(entry))
                trail = trail[:1] if os.path.isabs(target) else trail
                waiting += target.split(os.sep)[::-1]
            else:
                trail.append(entry)
        return trail[-1]._replace(is_plain=is_plain)

    def child(self, folder: Entry, name: str) -> Entry:
        path, real, layer_mode = _join(folder.path, name), None, 0
        if folder.real is not None:
            real = _join(folder.real, name)
        if folder.layer_mode:
            layer_mode = _mode(self.layer + path)
            if under := _target(self._mark_of(path)):
                real = None if under == GONE else under
        real_mode = _mode(real) if real else 0
        if real and stat.S_ISLNK(real_mode) and self._is_shown(real):
            real_mode = 0
        return Entry(path, real, real_mode, layer_mode)

    def actual(self, entry: Entry) -> str:
        """Where to read an entry. For what is missing, that is a path which is missing too."""
        is_real = stat.S_ISDIR(entry.real_mode) and stat.S_ISDIR(entry.layer_mode)
        if entry.real is None or (entry.layer_mode and not is_real):
            return self.layer + entry.path
        is_dangling = not (entry.mode or entry.is_outside) and self._is_shown(entry.real)
        return self.layer + entry.path if is_dangling else entry.real

    def is_merged(self, folder: Entry) -> bool:
        """Whether the kernel would list a folder otherwise than the script must see it."""
        hides_run = folder.path == os.path.dirname(self.run)
        return bool(folder.layer_mode) or not folder.is_plain or hides_run

    def names(self, folder: Entry) -> list[str]:
        if not stat.S_ISDIR(folder.mode):
            fail(errno.ENOTDIR if folder.mode else errno.ENOENT)
        real = posix.scandir(folder.real) if folder.real and stat.S_ISDIR(folder.real_mode) else ()
        names = {e.name: None for e in real if not (e.is_symlink() and self._is_shown(e.path))}
        for own in posix.listdir(self.layer + folder.path) if folder.layer_mode else ():
            name = own[len(MARK) :] if own.startswith(MARK) else own
            names[name] = None
            if not self.child(folder, name).mode:
                del names[name]
        # A script that copies its own folder must not copy the layer into the layer.
        return [name for name in names if _join(folder.path, name) != self.run]

    def is_open(self, entry: Entry) -> bool:
        """Whether a change to an entry is really made."""
        if entry.is_outside or (entry.mode and not _is_stored(entry.mode)):
            return entry.is_outside or not entry.layer_mode
        is_diverted = entry.real != entry.path or (entry.layer_mode and not _is_folder(entry))
        return not is_diverted and self.places.is_open(entry.path, bool(entry.mode))

    # Changing.

    def for_writing(self, entry: Entry, keeps: bool) -> str:
        """The path to write to. With `keeps`, it has the file's content."""
        if entry.mode and not stat.S_ISREG(entry.mode):
            return self.actual(entry)
        if self.is_open(entry):
            return self._opened(entry)
        path = self.layer + entry.path
        if not entry.mode:
            self._show(entry, self._prepared(entry))
        elif not entry.layer_mode:
            self._copy(entry, self._prepared(entry), keeps)
        return path

    def for_making(self, entry: Entry) -> str:
        """The path at which to make a link or a pipe."""
        if entry.mode:
            fail(errno.EEXIST)
        return self.for_writing(entry, keeps=False)

    def make_folder(self, entry: Entry, mode: int) -> None:
        if entry.mode:
            fail(errno.EEXIST)
        if self.is_open(entry):
            posix.mkdir(self._opened(entry), mode)
        else:
            posix.mkdir(self._prepared(entry), mode)
            self._show(entry, None)

    def link(self, old: Entry, new: Entry) -> None:
        if new.mode:
            fail(errno.EEXIST)
        if not old.mode or _is_folder(old):
            fail(errno.EPERM if old.mode else errno.ENOENT)
        if old.layer_mode or self.is_open(old):
            posix.link(self.actual(old), self.for_making(new), follow_symlinks=False)
        else:  # a write through a real link would reach the real file
            self._prepared(new)
            self._mark(new, self.actual(old))

    def remove(self, entry: Entry, is_folder: bool) -> None:
        if self.is_open(entry) and (entry.real_mode or entry.is_outside):
            (posix.rmdir if is_folder else posix.unlink)(entry.path)
            entry = entry._replace(real_mode=0)
        elif not entry.mode:
            fail(errno.ENOENT)
        else:
            self._check_replaceable(entry, is_folder)
        self._drop_layer(entry)
        self._hide(entry)

    def rename(self, old: Entry, new: Entry) -> None:
        is_real = self.is_open(old)
        if is_real and self.is_open(new):
            posix.rename(old.path, self._opened(new))
            return
        if not (old.mode or old.is_outside):
            fail(errno.ENOENT)
        if old.path == new.path:
            return
        if new.path.startswith(old.path + os.sep):
            fail(errno.EINVAL)
        if new.mode:
            self._check_replaceable(new, _is_folder(old))
        if old.layer_mode and not _is_folder(old) and self.is_open(new):
            _move(self.layer + old.path, self._opened(new))
        else:
            path = self._prepared(new)
            if _is_folder(new) or not (is_real or old.layer_mode):
                self._drop_layer(new)
            if is_real or old.layer_mode:
                _move(old.path if is_real else self.layer + old.path, path)
            if old.real and old.real_mode and not is_real:
                self._mark(new, old.real)
            elif new.real_mode:
                self._mark(new, GONE)
            if not (new.mode or _is_folder(old) or old.real_mode):
                self._show(new, path)
        if not is_real:
            self._hide(old)

    def _check_replaceable(self, entry: Entry, by_folder: bool) -> None:
        if _is_folder(entry) != by_folder:
            fail(errno.ENOTDIR if by_folder else errno.EISDIR)
        if by_folder and self.names(entry):
            fail(errno.ENOTEMPTY)

    def _opened(self, entry: Entry) -> str:
        if not (entry.mode or entry.is_outside):
            _make_folders(os.path.dirname(entry.path))  # a cache's may be only in the layer
            self.places.note_new(entry.path)
        return entry.path

    def _prepared(self, entry: Entry) -> str:
        """Make way for an entry in the layer, unless the real write would be forbidden too."""
        folder = os.path.dirname(entry.path)
        if entry.real == entry.path and _mode(folder) and not entry.mode:
            _check_access(folder)
        _make_folders(self.layer + folder.rstrip(os.sep), self.layer)
        return self.layer + entry.path

    def _copy(self, entry: Entry, path: str, keeps: bool) -> None:
        assert entry.real is not None
        _check_access(entry.real)
        if keeps and posix.stat(entry.real).st_size > _MOST_COPIED:
            self._refuse(
                f"open {entry.path} for changes, and that file is too large to work on a copy of "
                "it; have the script open it for reading only"
            )
        draft = os.path.join(os.path.dirname(self.layer), f"draft.{os.urandom(8).hex()}")
        with _io.open(draft, "xb") as copy:
            if keeps:
                with _io.open(entry.real, "rb") as original:
                    copy.writelines(iter(lambda: original.read(1 << 20), b""))
        posix.chmod(draft, stat.S_IMODE(entry.real_mode))
        try:
            posix.link(draft, path)  # of several ranks that open one file, the first wins
        except OSError:
            if not _mode(path):  # a file system without links
                posix.rename(draft, path)
                return
        posix.unlink(draft)

    def _drop_layer(self, entry: Entry) -> None:
        path = self.layer + entry.path
        if stat.S_ISDIR(entry.layer_mode):
            for mark in posix.listdir(path):
                posix.unlink(_join(path, mark))
            posix.rmdir(path)
        elif entry.layer_mode:
            posix.unlink(path)

    def _hide(self, entry: Entry) -> None:
        if entry.real_mode:
            self._prepared(entry)
            self._mark(entry, GONE)
        elif entry.real and not entry.is_outside and self._is_shown(entry.real):
            with contextlib.suppress(FileNotFoundError):
                posix.unlink(entry.real)

    def _mark_of(self, path: str) -> str:
        folder, _, name = path.rpartition(os.sep)
        return f"{self.layer}{folder}{os.sep}{MARK}{name}"

    def _mark(self, entry: Entry, under: str) -> None:
        draft = os.path.join(os.path.dirname(self.layer), f"draft.{os.urandom(8).hex()}")
        posix.symlink(under, draft)
        posix.rename(draft, self._mark_of(entry.path))

    def _show(self, entry: Entry, target: str | None) -> None:
        """Let other programs see a new file through a link, or a new folder as an empty one."""
        if entry.real != entry.path or is_like_a_checkpoint(os.path.basename(entry.path)):
            return
        with contextlib.suppress(OSError):
            posix.symlink(target, entry.path) if target else posix.mkdir(entry.path)
            posix.symlink(entry.path, _join(self._shown, os.urandom(8).hex()))

    def _is_shown(self, real: str) -> bool:
        return _target(real).startswith(self.layer + os.sep)


def fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))


def _join(folder: str, name: str) -> str:
    return folder + name if folder == os.sep else folder + os.sep + name


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _target(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""


def _is_folder(entry: Entry) -> bool:
    return stat.S_ISDIR(entry.mode)


def _is_stored(mode: int) -> bool:
    """Whether a mode is that of a file, a folder or a link, as opposed to a device or pipe."""
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)


def _check_access(path: str) -> None:
    if not posix.access(path, os.W_OK):
        fail(errno.EACCES)


def _make_folders(path: str, top: str = os.sep) -> None:
    if not _mode(path):
        if path != top:
            _make_folders(os.path.dirname(path), top)
        with contextlib.suppress(FileExistsError):
            posix.mkdir(path)


def _move(old: str, new: str) -> None:
    """The layer may lie on another file system than the script expects."""
    try:
        posix.rename(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        import shutil

        shutil.move(old, new)
