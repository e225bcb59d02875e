"""Finding the looks that a command's processes have finished, and bringing its ranks together."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path

from truestep.codec import decode
from truestep.protocol.channel import Channel
from truestep.protocol.guarded import LAST, OPEN, SAVES, Look, Pulse
from truestep.protocol.watched import Process, jobs_of

_PATIENCE_SECONDS = 60
_MOST_STEPS_OF_A_LOOK = 64


@dataclasses.dataclass
class FinishedLook:
    job: Path
    """The folder of the job's first process, which stands for the job."""
    look: Look
    folders: dict[int, Path] = dataclasses.field(default_factory=dict)
    processes: dict[int, Process] = dataclasses.field(default_factory=dict)
    """By rank, the folders of those that took the look, and how each stood at its end."""
    found_at: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(folder for _, folder in sorted(self.folders.items()))

    @property
    def first_process(self) -> Process:
        return self.processes[min(self.processes)]

    @property
    def is_whole(self) -> bool:
        return len(self.folders) == self.first_process.ranks


class Looks:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.processes: dict[Path, Process] = {}
        """By its folder, each process that trains, as it was last heard of."""
        self.jobs: dict[Path, list[Path]] = {}
        self._job_of: dict[Path, Path] = {}
        self._found: set[Path] = set()
        self._waiting: dict[tuple[object, ...], FinishedLook] = {}

    def pulse(self, home: Path) -> Pulse:
        with contextlib.suppress(OSError, ValueError):
            return decode(Pulse, Channel(home).get("pulse"))
        return Pulse(self.processes[home].steps)

    def ready(self, has_ended: bool) -> Iterator[FinishedLook]:
        """The looks in their order. Take each one's folders away before you ask for the next."""
        self._find_processes()
        for home in self.processes:
            self._find_looks(home, has_ended)
        held_up: set[Path] = set()
        for key, own in sorted(self._waiting.items(), key=lambda item: _place(item[1].look)):
            if own.job not in held_up and (has_ended or self._is_complete(own)):
                del self._waiting[key]
                yield own
                self._found.difference_update(path for path in own.paths if not path.exists())
            else:
                held_up.add(own.job)

    def _is_complete(self, own: FinishedLook) -> bool:
        if own.is_whole or own.look.kind == SAVES:
            return True
        homes = self.jobs[own.job]
        missing = [home for home in homes if self.processes[home].rank not in own.folders]
        have_passed = len(homes) == own.first_process.ranks and all(
            self.pulse(home).steps > own.look.first + _MOST_STEPS_OF_A_LOOK for home in missing
        )
        return have_passed or time.monotonic() - own.found_at > _PATIENCE_SECONDS

    def _find_processes(self) -> None:
        known = len(self.processes)
        for name in sorted(os.listdir(self._root)):
            if name[0].isdigit() and (home := self._root / name) not in self.processes:
                with contextlib.suppress(OSError):  # it has not written that yet
                    self.processes[home] = decode(Process, Channel(home).get("process"))
        for job in jobs_of(self.processes) if len(self.processes) > known else ():
            key = next((self._job_of[home] for home in job if home in self._job_of), min(job))
            self.jobs[key] = list(job)
            self._job_of.update(dict.fromkeys(job, key))

    def _find_looks(self, home: Path, has_ended: bool) -> None:
        """A job that was killed leaves its last look open, with the steps that it had finished."""
        names = (name for name in os.listdir(home) if name.startswith("look"))
        for folder in (home / name for name in names if has_ended or not name.endswith(OPEN)):
            if folder in self._found:
                continue
            self._found.add(folder)
            try:
                look = decode(Look, Channel(folder).get("look"))
                process = decode(Process, Channel(folder).get("process"))
            except OSError:
                continue
            self.processes[home] = max(process, self.processes[home], key=lambda own: own.steps)
            job = self._job_of[home]
            step = None if look.kind == LAST else look.first
            key = job, look.kind, step, folder if look.kind == SAVES else None
            own = self._waiting.setdefault(key, FinishedLook(job, look))
            own.look = look if process.rank <= min(own.folders, default=process.rank) else own.look
            own.folders[process.rank], own.processes[process.rank] = folder, process


def _place(look: Look) -> tuple[bool, int, bool]:
    return look.kind == LAST, look.first, look.kind == SAVES
