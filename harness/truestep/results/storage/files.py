"""Writing a file so that a kill or an error cannot damage it."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from truestep.errors import SetupError

# No report has such a name. A flag that lacks its value takes the next word for it.
_USERS_WORK = (
    *(".py", ".ipynb", ".sh", ".sbatch", ".toml", ".ini", ".cfg", ".yaml", ".yml", ".zip"),
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".npy", ".npz", ".h5", ".mdl"),
)


def check_outputs(json: Path | None, html: Path | None, inputs: Sequence[Path]) -> None:
    """Refuse, before a run, the files for its results and its page that it could not write."""
    for flag, path in (("--truestep-json", json), ("--truestep-html", html)):
        if path:
            check_writable(path, flag, inputs)
    if json and html and json.resolve() == html.resolve():
        raise SetupError("--truestep-html and --truestep-json name one file; give two")


def check_writable(path: Path, flag: str, inputs: Iterable[Path] = ()) -> None:
    """Check that `path` can be written, to fail before the run rather than after it.

    `inputs` are the files that the run reads, and folders in which no file may be replaced.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_there = _is_special(path) and path.exists()
        place = path if is_there else Path(os.path.realpath(path)).parent
        is_writable = not path.is_dir() and os.access(place, os.W_OK)
    except OSError as error:
        raise SetupError(f"{path} cannot be written ({error.strerror}); change {flag}") from None
    if not is_writable:
        raise SetupError(f"{path} cannot be written; give {flag} the path of a file")
    if path.is_file():
        real = Path(os.path.realpath(path))
        if identities([real, *real.parents]) & identities(inputs):
            raise SetupError(f"{path} is an input, and {flag} would replace it; give another file")
        if real.suffix.lower() in _USERS_WORK:
            raise SetupError(f"{path} is no report, and {flag} would replace it; give another file")


def identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """The device and inode of each path that exists.

    A file has one such pair, by whatever link or spelling it is named.
    """
    found = set()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            found.add((status.st_dev, status.st_ino))
    return found


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A seekable file that becomes `path` if the block ends well, and is dropped otherwise.

    Readers of a plain file see the old content or the new, never a part, and it keeps its mode.
    A link or a device is written through once the content is whole. An `OSError` becomes a
    `SetupError`.
    """
    try:
        with (_through if _is_special(path) else _replacing)(path) as file:
            yield file
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror or error}") from None


def write_whole(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def copy_into(source: Path, folder: Path) -> None:
    """Copy a folder's files into another. Those that are there already keep their modes."""
    for file in filter(Path.is_file, source.rglob("*")):
        (copy := folder / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as content, writing(copy) as draft:
            shutil.copyfileobj(content, draft)


def take_access(old: Path, new: Path) -> None:
    """Open `new`, which is still private, to those who may read `old` and to nobody else."""
    status = old.stat()
    for owner in ((status.st_uid, -1), (-1, status.st_gid)):
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    with contextlib.suppress(OSError):  # some file systems have no modes
        if new.stat().st_gid == status.st_gid:
            shutil.copystat(old, new)  # with its access control list
            os.utime(new)
        else:
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def _is_special(path: Path) -> bool:
    """Whether `path` is a link, a pipe or a device such as /dev/stdout.

    These must be written to, not replaced.
    """
    return path.is_symlink() or (path.exists() and not path.is_file())


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    mode = 0o600 if path.exists() else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if mode == 0o600:
                take_access(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _through(path: Path) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        with _open_through(path) as file:
            shutil.copyfileobj(draft, file)


def _open_through(path: Path) -> IO[bytes]:
    """Open `path` for writing, by its descriptor if it is our stdout or stderr.

    Opened anew, a /dev/stdout that the shell has sent to a log would wipe that log.
    """
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return open(descriptor, "wb", closefd=False)
    return path.open("wb")
