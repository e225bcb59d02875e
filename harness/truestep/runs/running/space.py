"""Telling a full disk from a fault of the target."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from truestep.errors import SetupError, WorkerError

# Not "File too large", which the damage suite brings about on purpose.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_SAYS_NO_ROOM = re.compile("|".join(re.escape(os.strerror(number)) for number in _NO_ROOM))
_PROBE_BYTES = 1 << 20
_CURE = "free some space there, or give another with --truestep-workdir"


class DiskFull(SetupError):
    """There was no room to write, which says nothing of the target."""


@contextlib.contextmanager
def watching(run: Path, root: Path) -> Iterator[None]:
    """Raise an error that comes of a full disk as `DiskFull`.

    It tries the disk, since libraries word a failed write in many ways, or die of it.
    """
    __tracebackhide__ = True
    try:
        yield
    except (OSError, WorkerError) as error:
        # Of a worker's log, only its exception counts: a stack may warn of a disk and go on.
        raised = isinstance(error, WorkerError) and error.exception
        said = _SAYS_NO_ROOM.search(raised or str(error))
        if reason := _why_no_room(run) or (said and str(run) in said.string and said[0]):
            raise DiskFull(f"the work folder {root} is full ({reason}); {_CURE}") from None
        if not said:
            raise
        raise DiskFull(
            f"a disk is full ({said[0]}): the work folder {root}, which has "
            f"{shutil.disk_usage(run).free >> 20:,} MiB free now, or else a temporary folder or "
            f"a cache; {_CURE}\n{error}"
        ) from None


def _why_no_room(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_PROBE_BYTES))  # which no file system can compress
            file.flush()
            os.fsync(file.fileno())  # NFS tells of a quota only now
    except OSError as error:
        return error.strerror if error.errno in _NO_ROOM else None
    return None
