"""The work folder: all that pytest shares with its workers."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from truestep.errors import SetupError
from truestep.protocol.channel import Channel
from truestep.runs.running import notices, space


def new_run_folder(root: Path, is_mounted: bool = False) -> Path:
    """A folder of this run's own, so that two runs in one place do not meet.

    It is private, unless a cluster mounts folders within it as another user. Whoever may pass its
    parent may then pass through it, though not list it.
    """
    try:
        is_new = not root.exists()
        (root / "runs").mkdir(parents=True, exist_ok=True)
        if is_new:
            (root / ".gitignore").write_text("*\n")
        run = Path(tempfile.mkdtemp(dir=root / "runs", prefix="")).resolve()
        if is_mounted:
            with contextlib.suppress(OSError):  # some file systems have no modes
                run.chmod(run.stat().st_mode | run.parent.stat().st_mode & 0o011)
        return run
    except OSError as error:
        raise SetupError(
            f"the work folder {root} cannot be written ({error.strerror}); "
            "give another with --truestep-workdir"
        ) from None


class Workdir:
    """One pytest process's part of a run's folder."""

    def __init__(self, run: Path, process: str) -> None:
        self.run, self.root, self._own = run, run.parents[1], run / process
        self.notices = run / "notices"
        self._numbers = itertools.count()
        self._began = time.time()

    def new(self, kind: str) -> Path:
        return self._own / kind / str(next(self._numbers))

    def made(self, kind: str) -> Path:
        (folder := self.new(kind)).mkdir(parents=True)
        return folder

    def tell(self, line: str) -> None:
        """Show the user a line at once, from any process of the run."""
        notices.tell(self.notices, line)

    def watching_space(self) -> contextlib.AbstractContextManager[None]:
        """A context in which an error that comes of a full disk is raised as `DiskFull`."""
        return space.watching(self.run, self.root)

    def cache(self, target: str) -> Path:
        folder = self.root / "cache" / target
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def stage(self, packages: Iterable[str]) -> Path:
        """Copy these packages to where a worker on any node can import them; return boot.py.

        A package that pytest cannot find is left to the target's own environment.
        """
        code = self._own / "code"
        code.mkdir(parents=True, exist_ok=True)
        for package in {"truestep", *packages}:
            spec = importlib.util.find_spec(package)
            if spec is None:
                continue
            if not spec.submodule_search_locations:
                assert spec.origin is not None
                shutil.copy2(spec.origin, code)
            elif not (code / package).exists():
                # Named only once it is whole, since the disk may fill.
                draft = code / f".{package}"
                unread = shutil.ignore_patterns(".*", "*-pytest-*.pyc")
                for location in spec.submodule_search_locations:
                    shutil.copytree(location, draft, ignore=unread, dirs_exist_ok=True)
                draft.rename(code / package)
        return code / "truestep" / "worker" / "boot.py"

    def keep_failure(self, case: str, traces: Iterable[Path]) -> Path:
        """Keep a failing case's traces beyond the run, in place of those of earlier runs."""
        digest = hashlib.sha256(case.encode()).hexdigest()[:8]
        name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', case)[:80]}{digest}"
        folder = self.root / "failures" / f"{name}-{self.run.name}"
        for old in list(folder.parent.glob(f"{name}-*")):
            with contextlib.suppress(OSError):
                # A run that overlapped with this one keeps its own.
                is_live = (self.run.parent / old.stem.rpartition("-")[2]).exists()
                if old.stem == folder.name or not (is_live or old.stat().st_mtime > self._began):
                    shutil.rmtree(old) if old.is_dir() else old.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        for trace in traces:
            shutil.copytree(trace, folder / trace.name, copy_function=_link, dirs_exist_ok=True)
        return folder

    def first_to_say(self, topic: str) -> bool:
        """Whether this caller is the first to raise `topic`, among all the processes of the run."""
        return Channel(self.run).claim(f"said.{topic}")


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
