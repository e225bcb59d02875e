"""However a run ends, it is wound up and its folder goes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

# Twice, since workers that have not yet noticed may still be writing.
_JANITOR = 'read line; "$@"; rm -rf -- "$0"; sleep 2; rm -rf -- "$0"'


def stop_as_on_ctrl_c() -> Callable[[], None]:
    """Have SIGTERM and SIGHUP end the run in good order. Return what undoes this."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []

    def handle_with(handler: Any) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        handle_with(lambda *_: None)  # a scheduler may send it twice
        raise KeyboardInterrupt(signal.Signals(number).name)

    handle_with(stop)
    return lambda: handle_with(signal.SIG_DFL)


class Tenancy:
    """Marks a run's folder as live, and removes it even if this process is killed."""

    def __init__(self, run: Path, first: Sequence[str] = ()) -> None:
        """Mark `run` as live.

        If this process is killed, the command `first` runs before it goes.
        """
        self._run = run
        self._lock: IO[bytes] = (run / "locking").open("wb")
        # Named only once it is locked. Where locks do not work, no other run will touch it.
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (run / "locking").rename(run / _lock_name())
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, str(run), *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def end(self) -> None:
        if self._lock.closed:
            return
        self._lock.close()  # first, since NFS cannot remove a folder with an open file
        shutil.rmtree(self._run, ignore_errors=True)
        self._janitor.kill()
        self._janitor.communicate()


def sweep(runs: Path) -> None:
    """Remove the folders of this host's dead runs, whose janitors died with them."""
    for lock in [run / _lock_name() for run in runs.iterdir()]:
        with contextlib.suppress(OSError):
            with lock.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent, ignore_errors=True)


def _lock_name() -> str:
    """The name of this host's lock file in a run's folder.

    Some shared file systems keep a lock within one host, so each judges only its own runs.
    """
    return f"live.{socket.gethostname().replace(os.sep, '_')}"
