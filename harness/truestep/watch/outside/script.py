"""One run of a user's command: start it, wait until it has its steps, and end it."""

from __future__ import annotations

import contextlib
import enum
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from truestep.codec import encode
from truestep.findings.phrases import count
from truestep.protocol.channel import Channel
from truestep.protocol.watched import (
    FOLDER_VARIABLE,
    Process,
    WatchSettings,
    has_parked,
    processes_in,
)
from truestep.runs.running.logs import END, tail
from truestep.runs.running.waits import Wait, heartbeat
from truestep.watch.outside.aside import Store
from truestep.watch.outside.injection import Injection, is_isolated, launching
from truestep.watch.outside.others import Others
from truestep.watch.outside.request import Command, Watch
from truestep.watch.outside.tree import Tree, has_torch
from truestep.watch.writes.saves import REFUSAL
from truestep.watch.writes.start import SETTINGS

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 0.5
_SEARCH_SECONDS, _SEARCH_SHARE = 1, 0.002
_QUIET_SECONDS = 15


class HowItEnded(enum.Enum):
    PARKED = enum.auto()
    BY_ITSELF = enum.auto()
    TIMED_OUT = enum.auto()
    UNWATCHED = enum.auto()
    """A process has loaded torch without the recorder, and would train to its end."""
    REFUSED = enum.auto()
    """The recorder could not start."""
    FORBIDDEN = enum.auto()
    """The script was about to make a change that cannot be diverted."""


@dataclass(frozen=True)
class Ran:
    title: str
    """Such as "the command of --resume"."""
    folder: Path
    log: Path
    ending: HowItEnded
    status: int | None
    """The command's own, if it ended by itself."""
    processes: dict[Path, Process]
    asked: int = 0
    """The updates that it was to make."""
    left_out: Sequence[str] = ()
    """The other jobs that its end kept from being judged, in words."""


class CommandRunner:
    def __init__(
        self,
        watch: Watch,
        injection: Injection,
        folder: Path,
        store: Store,
        tell: Callable[[str], None],
    ) -> None:
        self._watch, self._injection, self._store, self._tell = watch, injection, store, tell
        self._channel, self._tree = Channel(folder), Tree(folder)

    def run(self, title: str, command: Command, settings: WatchSettings, log: Path) -> Ran:
        folder = self._channel.folder
        folder.mkdir(parents=True)
        self._channel.put("settings", encode(settings))
        self._store.open()
        writes = str(self._store.folder), str(self._watch.project), not self._watch.allow_writes
        self._channel.put(SETTINGS, writes)
        if is_isolated(command):
            log.touch()
            return Ran(title, folder, log, HowItEnded.UNWATCHED, None, {})
        with contextlib.ExitStack() as stack:
            stack.callback(heartbeat(self._channel).set)
            root = stack.enter_context(self._started(title, command, log))
            ending, status = self._wait(title, root, settings, log), root.poll()
            has_steps = ending is HowItEnded.PARKED
            left_out = Others(self._tree).left_out(processes_in(folder)) if has_steps else []
        return Ran(
            title, folder, log, ending, status, processes_in(folder), settings.steps, left_out
        )

    @contextlib.contextmanager
    def _started(
        self, title: str, command: Command, log: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        words, root = self._injection.words(command), None
        try:
            with log.open("ab") as file, launching(words):
                root = subprocess.Popen(
                    words,
                    cwd=self._watch.cwd,
                    env=self._injection.environment(self._channel.folder),
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            self._tree.adopt(root.pid)
            yield root
        finally:
            self._end(title, log)
            if root:
                root.poll()

    def _end(self, title: str, log: Path) -> None:
        wait = Wait(self._tell, _SEARCH_SECONDS)

        def waiting() -> None:
            if wait.is_due():
                wait.goes_on(f"waiting to end {title} outside a save", "Ctrl-C ends it at once")

        try:
            self._tree.park(waiting)
        finally:
            if self._tree.members():
                with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
                    file.write(f"\n{END}\n")
            self._store.drop(self._tree.end())

    def _wait(
        self, title: str, root: subprocess.Popen[bytes], settings: WatchSettings, log: Path
    ) -> HowItEnded:
        began = time.monotonic()
        next_search = began + _SEARCH_SECONDS
        wait = Wait(self._tell, _QUIET_SECONDS)
        others = Others(self._tree)
        while True:
            has_ended, now = root.poll() is not None, time.monotonic()
            processes = processes_in(self._channel.folder)
            parked = [process for own, process in processes.items() if has_parked(own)]
            if "refused" in (marks := self._channel.names()):
                return HowItEnded.REFUSED
            if REFUSAL in marks:
                return HowItEnded.FORBIDDEN
            if parked and not others.are_coming(processes):
                return HowItEnded.PARKED
            if has_ended and (root.returncode or not self._tree.goes_on_in_the_background()):
                return HowItEnded.BY_ITSELF
            if now - began > self._watch.timeout:
                return HowItEnded.TIMED_OUT
            if not parked and now > next_search:
                worked = time.process_time()
                if any(map(self._is_unwatched, self._tree.members())):
                    return HowItEnded.UNWATCHED
                # Once a process trains, another that would do so unwatched is rare.
                share = _SEARCH_SHARE if processes else 1
                next_search = now + max(_SEARCH_SECONDS, (time.process_time() - worked) / share)
            if wait.is_due():
                doing = self._doing(list(processes.values()), len(parked), settings.steps)
                wait.goes_on(f"{title} {doing}", tail(log, 1)[:200])
            time.sleep(min(_LONGEST_POLL_SECONDS, max(_POLL_SECONDS, (now - began) / 100)))

    def _is_unwatched(self, process: psutil.Process) -> bool:
        if not has_torch(process):
            return False
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            path = variables.get("PYTHONPATH", "")
            if FOLDER_VARIABLE in variables and str(self._injection.code) not in path:
                return True
        return "torch" not in self._channel.names()

    def _doing(self, processes: list[Process], parked: int, steps: int) -> str:
        if parked:
            return f"has its steps on {parked} of {count(processes[0].ranks, 'rank')}"
        if not processes:
            names = self._channel.names()
            if "python" not in names:
                return "has not started Python yet"
            return (
                "has not begun to train yet" if "torch" in names else "has not imported torch yet"
            )
        slowest = min(processes, key=lambda process: process.updates)
        if slowest.updates >= steps:
            return "has its steps, and will be ended before the next"
        return f"has made {slowest.updates} of {count(steps, 'update')}"
