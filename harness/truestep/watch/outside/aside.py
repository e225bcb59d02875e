"""The store that takes a command's writes, and setting what it holds aside at the end."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from truestep.watch.writes.overlay import GONE, LAYER, MARK, SHOWN
from truestep.watch.writes.places import MADE

_ELSEWHERE = "_elsewhere"
"""Holds what was written outside the project, by its absolute path."""


@dataclass
class SetAside:
    """What became of a command's writes. A file in the project has its relative path."""

    folder: Path
    saved: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    """The real files and folders that the script overwrote, removed or renamed, as it believes."""
    dropped: list[str] = field(default_factory=list)
    """The files that were half-written when the command was ended."""


class Store:
    """A command's diverted writes. They lie in the run's folder, and go with it after a kill."""

    def __init__(self, run: Path, name: str) -> None:
        self.folder = run / f"writes.{name}"
        self._layer, self._dropped = self.folder / LAYER, list[Path]()

    @classmethod
    def all_in(cls, run: Path) -> list[Store]:
        return [cls(run, folder.suffix[1:]) for folder in run.glob("writes.*")]

    def open(self) -> None:
        for part in (SHOWN, MADE):
            (self.folder / part).mkdir(parents=True, exist_ok=True)

    @property
    def is_used(self) -> bool:
        return self._layer.exists()

    def drop(self, unfinished: Iterable[str]) -> None:
        for path in map(Path, unfinished):
            if path.is_relative_to(self._layer) and path.is_file():
                path.unlink()
                self._dropped.append(self._real(path))

    def withdraw(self) -> None:
        """Take away the links and folders that showed new files to other programs."""
        shown = (os.readlink(note) for note in (self.folder / SHOWN).glob("*"))
        for path in sorted(shown, reverse=True):
            # A real run may have put its own file there, or into that folder.
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.rmdir(path)
                elif Path(os.readlink(path)).is_relative_to(self._layer):
                    os.unlink(path)

    def set_aside(self, folder: Path, project: Path) -> SetAside:
        def named(path: Path) -> Path:
            return path.relative_to(project) if path.is_relative_to(project) else path

        self.withdraw()
        aside = SetAside(folder, dropped=[str(named(path)) for path in self._dropped])
        spared = set()
        for path in sorted(self._files()):
            real = self._real(path)
            if path.name.startswith(MARK):
                real = real.with_name(real.name.removeprefix(MARK))
                spared.update([real] if os.readlink(path) == GONE else [])
                continue
            spared.add(real)
            name = named(real)
            place = folder / (f"{_ELSEWHERE}{name}" if name.is_absolute() else name)
            folder.mkdir(mode=0o700, exist_ok=True)  # the real folder may have been private
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, place)
            aside.saved.append(str(name))
        aside.spared = sorted(str(named(path)) for path in spared if os.path.lexists(path))
        return aside

    def _files(self) -> Iterator[Path]:
        for folder, folders, files in os.walk(self._layer):
            links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
            yield from (Path(folder, name) for name in (*files, *links))

    def _real(self, path: Path) -> Path:
        return os.sep / path.relative_to(self._layer)
