"""All the processes of a watched command: finding them, and ending them between steps.

Run as a program, it ends the commands of a watcher that was killed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from truestep.protocol.channel import Channel
from truestep.protocol.watched import FOLDER_VARIABLE
from truestep.watch.outside.aside import Store
from truestep.watch.writes.saves import END, STILL, WRITER, Writer

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "busybox")
_PATIENCE_SECONDS = 10
_SAVE_SECONDS = 900
_SILENT_SECONDS = 60
_POLL_SECONDS = 0.05
_FORK_SECONDS, _BACKGROUND_SECONDS = 1, 10


class Tree:
    def __init__(self, folder: Path) -> None:
        self._folder, self._left_at = folder, 0.0
        self._seen: set[psutil.Process] = set()
        """The members found so far, since one may clear its variables and lose its parent."""

    def adopt(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._seen.add(psutil.Process(pid))

    def members(self) -> list[psutil.Process]:
        """Parents first. A launcher's ranks have sessions of their own, so no group holds all."""
        children: dict[int, list[psutil.Process]] = {}
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and pid != os.getpid():
                    children.setdefault(process.ppid(), []).append(process)
                    if process in self._seen or self._carries_folder(process):
                        found.append(process)
        for process in found:
            found += [child for child in children.get(process.pid, ()) if child not in found]
        self._seen.update(found)
        return sorted(found, key=lambda process: process.create_time())

    def goes_on_in_the_background(self) -> bool:
        """Once the command has ended, whether a job outlives it, as after `nohup python x.py &`."""
        self._left_at = self._left_at or time.monotonic()
        members, seconds = self.members(), time.monotonic() - self._left_at
        is_starting = seconds < _FORK_SECONDS or (
            seconds < _BACKGROUND_SECONDS and any("python" in program_of(m) for m in members)
        )
        return bool(members) and (is_starting or any(map(has_torch, members)))

    def _carries_folder(self, process: psutil.Process) -> bool:
        return process.environ().get(FOLDER_VARIABLE) == str(self._folder)

    def park(self, waiting: Callable[[], None] = lambda: None) -> None:
        """Ask the recorders to stand still, and wait until no process is inside a save."""
        channel, began = Channel(self._folder), time.monotonic()
        # A write may begin just before the second word, and none after it.
        for word in (END, STILL):
            (self._folder / word).touch()
            while any(writer.is_busy for writer in self._writers(channel)):
                if time.monotonic() - began > _SAVE_SECONDS:
                    return
                waiting()
                time.sleep(_POLL_SECONDS)

    def _writers(self, channel: Channel) -> Iterator[Writer]:
        names = [name for name in channel.names() if name.startswith(WRITER)]
        pids = {member.pid for member in self.members()} if names else set()
        for name in names:
            with contextlib.suppress(OSError):  # it has just left
                writer = Writer(*channel.get(name))
                is_heard = time.time() - (self._folder / name).stat().st_mtime < _SILENT_SECONDS
                if writer.host != socket.gethostname():
                    yield from [writer] * bool(pids and is_heard)
                elif writer.pid in pids and (is_heard or writer.unfinished):
                    yield writer

    def end(self) -> list[str]:
        """Once every process is gone, return the files that they left half-written."""
        unfinished: list[str] = []
        try:
            # First they stand still, so that none sees another end and goes on to its next command.
            members = self._frozen()
            with contextlib.suppress(OSError):
                (self._folder / STILL).touch()
                writers = self._writers(Channel(self._folder))
                unfinished += [path for writer in writers for path in writer.unfinished]
            # A script may save when it gets SIGTERM. A shell's trap would run, and after it the
            # rest of its script. A launcher such as srun needs SIGTERM.
            _send((m for m in members if is_shell(m) or runs_a_script(m)), signal.SIGKILL)
            _send(members, signal.SIGTERM)
            _send(members, signal.SIGCONT)
            self._await_end(lambda: None)
        finally:
            self._await_end(lambda: _send(self._frozen(), signal.SIGKILL))
        return unfinished

    def _frozen(self) -> list[psutil.Process]:
        frozen: list[psutil.Process] = []
        while new := [member for member in self.members() if member not in frozen]:
            _send(new, signal.SIGSTOP)
            frozen += new
        return frozen

    def _await_end(self, urge: Callable[[], None]) -> None:
        began = time.monotonic()
        while self.members() and time.monotonic() - began < _PATIENCE_SECONDS:
            urge()
            time.sleep(_POLL_SECONDS)


def has_torch(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return b"/libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def program_of(process: psutil.Process) -> str:
    """The name of a process's executable. Its own name may be that of its script."""
    with contextlib.suppress(psutil.Error):
        return Path(process.exe()).name
    return ""


def runs_a_script(process: psutil.Process) -> bool:
    """Whether a process is a Python, other than the one that frees the others' shared memory."""
    with contextlib.suppress(psutil.Error):
        is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
        return not is_tracker and ("python" in program_of(process) or has_torch(process))
    return False


def is_shell(process: psutil.Process) -> bool:
    return program_of(process) in _SHELLS


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # psutil makes sure that the id has not been reused


def _end_orphans(commands: Path) -> None:
    for folder in commands.glob("*"):
        tree = Tree(folder)
        try:
            tree.park()
        finally:
            tree.end()
    for store in Store.all_in(commands.parent):
        store.withdraw()


if __name__ == "__main__":
    _end_orphans(Path(sys.argv[1]))
