"""Writing a file so that a kill or an error cannot damage it."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from truestep.errors import SetupError


def check_writable(path: Path, flag: str) -> None:
    """Fail before the run rather than after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_there = _is_special(path) and path.exists()
        place = path if is_there else Path(os.path.realpath(path)).parent
        is_writable = not path.is_dir() and os.access(place, os.W_OK)
    except OSError as error:
        raise SetupError(f"{path} cannot be written ({error.strerror}); change {flag}") from None
    if not is_writable:
        raise SetupError(f"{path} cannot be written; give {flag} the path of a file")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A seekable file that becomes `path` if the block ends well, and is dropped otherwise.

    Readers of a plain file see the old content or the new, never a part. A link or a device is
    written through once the content is whole. An `OSError` becomes a `SetupError`.
    """
    try:
        with (_through if _is_special(path) else _replacing)(path) as file:
            yield file
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror or error}") from None


def write_whole(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def _is_special(path: Path) -> bool:
    """A link, a pipe or a device such as /dev/stdout, which must be written to, not replaced."""
    return path.is_symlink() or (path.exists() and not path.is_file())


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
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
    """Opened anew, a /dev/stdout that the shell has sent to a log would wipe that log."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return open(descriptor, "wb", closefd=False)
    return path.open("wb")
