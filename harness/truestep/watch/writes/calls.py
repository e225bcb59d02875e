"""Python's own functions on files, each led through the gate."""

from __future__ import annotations

import _io
import functools
import io
import os
import posix
import stat
import sys
from typing import Any, Callable, Iterator

from truestep.watch.writes.gate import Gate, is_path, naming

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOOKING = ("stat", "lstat", "access", "readlink", "statvfs", "getxattr", "listxattr")
_RETOUCHING = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
_OF_THE_LINK = ("lstat", "readlink", "lchown")


class Replacement:
    """Like the built-in function that it stands for, it does not become a method in a class."""

    def __init__(self, real: Any, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real, updated=())
        self.__module__ = "io" if real is _io.open else "os"  # where pickle finds it
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


class _Listed:
    """What `os.DirEntry` is for a real folder."""

    def __init__(self, name: Any, path: Any, whole: str) -> None:
        self.name, self.path, self._whole = name, path, whole

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())


class _Listing:
    def __init__(self, entries: list[_Listed]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Opening:
    """All that is replaced where writes go through, so that a save is still never cut off."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._overlay = gate, gate.overlay
        self._written: set[tuple[int, int]] = set()

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & os.O_EXCL and sys._getframe(2).f_globals.get("__name__") == "tempfile":
            self._overlay.places.note_temporary(os.fsdecode(path))
        with naming(path):
            if flags & WRITING:
                actual, matters = self._gate.for_writing(path, flags, dir_fd)
            else:
                follow = not flags & os.O_NOFOLLOW
                actual, matters = self._gate.for_reading(path, follow, dir_fd), False
            descriptor = posix.open(actual, flags, mode, dir_fd=dir_fd)
        if matters:
            self._written.add(_identity(descriptor))
        elif actual is not path and stat.S_ISDIR(posix.fstat(descriptor).st_mode):
            self._gate.folders[descriptor] = actual, self._gate.entry(path, True, dir_fd).path
        else:
            self._gate.folders.pop(descriptor, None)
        return descriptor

    def opener(self, path: Any, flags: int) -> int:
        return self.open(path, flags, 0o666)

    def open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        # A script's own opener calls `os.open`, which leads here too.
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = self.opener
        return self.followed(_io.open(file, *args, **kwargs))

    def followed(self, file: Any) -> Any:
        if file.writable() and (identity := _identity(file.fileno())) in self._written:
            self._written.discard(identity)
            self._gate.saves.follow(file)
        return file


class _Diverting(_Opening):
    def looking(self, name: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = name not in _OF_THE_LINK and kwargs.get("follow_symlinks", True)
        try:
            actual = self._gate.for_reading(path, follow, kwargs.get("dir_fd"))
            return getattr(posix, name)(actual, *args, **kwargs)
        except OSError:
            if name == "access":
                return False
            with naming(path):
                raise

    def retouching(self, name: str, path: Any, *args: Any, **kwargs: Any) -> None:
        """A real file keeps its mode, owner and times, and is not worth a copy for them."""
        follow = name not in _OF_THE_LINK and kwargs.get("follow_symlinks", True)
        with naming(path):
            if is_path(path):
                entry = self._gate.entry(path, follow, kwargs.get("dir_fd"))
                path = self._overlay.actual(entry)
                if entry.real_mode and path == entry.real and not self._overlay.is_open(entry):
                    return
            getattr(posix, name)(path, *args, **kwargs)

    def truncate(self, path: Any, length: int) -> None:
        with naming(path):
            flags = os.O_WRONLY | (0 if length else os.O_TRUNC)
            posix.truncate(
                self._gate.for_writing(path, flags)[0] if is_path(path) else path, length
            )

    def listdir(self, path: Any = None) -> list[Any]:
        if not self._overlay.is_empty:
            with naming(path):
                folder = self._gate.entry(os.curdir if path is None else path)
                if not folder.is_outside and self._overlay.is_merged(folder):
                    names = self._overlay.names(folder)
                    is_bytes = is_path(path) and isinstance(os.fspath(path), bytes)
                    return list(map(os.fsencode, names)) if is_bytes else names
        return posix.listdir(path)

    def scandir(self, path: Any = None) -> Any:
        if not self._overlay.is_empty:
            with naming(path):
                folder = self._gate.entry(given := os.curdir if path is None else path)
            if not folder.is_outside and self._overlay.is_merged(folder):
                start = os.fspath(given) if is_path(given) else ""
                join, names = os.path.join, self.listdir(given)
                return _Listing(
                    [_Listed(n, join(start, n), join(folder.path, os.fsdecode(n))) for n in names]
                )
        return posix.scandir(path)

    def getcwd(self) -> str:
        return self._overlay.named(posix.getcwd())

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def chdir(self, path: Any) -> None:
        with naming(path):
            posix.chdir(self._gate.to_work_in(path))

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with naming(path):
            self._overlay.make_folder(self._gate.entry(path, False, dir_fd), mode)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        with naming(path):
            posix.mkfifo(self._overlay.for_making(self._gate.entry(path, False, dir_fd)), mode)

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with naming(src, dst):
            posix.symlink(src, self._overlay.for_making(self._gate.entry(dst, False, dir_fd)))

    def link(self, src: Any, dst: Any, **how: Any) -> None:
        with naming(src, dst):
            follow = how.get("follow_symlinks", sys.version_info >= (3, 14))
            old = self._gate.entry(src, follow, how.get("src_dir_fd"))
            self._overlay.link(old, self._gate.entry(dst, False, how.get("dst_dir_fd")))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        with naming(path):
            self._overlay.remove(self._gate.entry(path, False, dir_fd), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        with naming(path):
            self._overlay.remove(self._gate.entry(path, False, dir_fd), is_folder=True)

    def rename(self, src: Any, dst: Any, **how: Any) -> None:
        with naming(src, dst):
            old = self._gate.entry(src, False, how.get("src_dir_fd"))
            self._overlay.rename(old, self._gate.entry(dst, False, how.get("dst_dir_fd")))

    remove, replace = unlink, rename


def _identity(descriptor: int) -> tuple[int, int]:
    found = posix.fstat(descriptor)
    return found.st_dev, found.st_ino


def subclass(real: Any, name: str, method: Callable[..., Any]) -> type:
    """A class to put in the place of `real`, with one other method and all its instances."""

    class Same(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            is_own = cls.__base__ is real
            return isinstance(instance, real) if is_own else super().__instancecheck__(instance)

    return Same(real.__name__, (real,), {name: method, "__module__": real.__module__})


def replace_calls(gate: Gate) -> None:
    calls = _Diverting(gate) if gate.diverts else _Opening(gate)
    own: dict[str, Callable[..., Any]] = {"open": calls.open}
    if isinstance(calls, _Diverting):
        own.update((name, functools.partial(calls.looking, name)) for name in _LOOKING)
        own.update((name, functools.partial(calls.retouching, name)) for name in _RETOUCHING)
        own.update((name, getattr(calls, name)) for name in vars(_Diverting) if name in os.__all__)
    new: dict[Any, Any] = {getattr(posix, n): Replacement(getattr(posix, n), own[n]) for n in own}
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        able.update([new[real] for real in able if real in new])
    new[_io.open] = Replacement(_io.open, calls.open_file)

    def begin(
        file: Any, name: Any, mode: str = "r", closefd: Any = True, opener: Any = None
    ) -> None:
        _io.FileIO.__init__(file, name, mode, closefd, opener or calls.opener)
        calls.followed(file)

    io.FileIO = subclass(_io.FileIO, "__init__", begin)  # type: ignore[misc, assignment]
    _rebind({id(real): replacement for real, replacement in new.items()})


def _rebind(new: dict[int, Any]) -> None:
    """Wherever they are held, since a `.pth` file may have imported a module that keeps some."""
    modules = [m for m in list(sys.modules.values()) if m not in (posix, _io, None)]
    keepers = [vars(sys.modules[n]).values() for n in ("pathlib", "glob") if n in sys.modules]
    for owner in [*modules, *(own for each in keepers for own in each if isinstance(own, type))]:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if replacement := new.get(id(value.__func__ if type(value) is staticmethod else value)):
                setattr(owner, name, replacement)
