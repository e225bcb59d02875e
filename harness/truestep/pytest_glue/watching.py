"""The fixture `truestep_watch`, and how its links get from a test to the run's results."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import pytest

from truestep.errors import SetupError
from truestep.pytest_glue.outcomes import case_id
from truestep.running.run import Run
from truestep.storage.records import RunRecord
from truestep.storage.results import plain, typed
from truestep.watcher import text
from truestep.watcher.request import DEFAULT_STEPS, DEFAULT_TIMEOUT, Command, Watch
from truestep.watcher.results import results_of
from truestep.watcher.verdict import Status, Watched
from truestep.watcher.watch import Watcher

_UNREPORTED = pytest.StashKey[list[RunRecord]]()


class WatchFixture:
    def __init__(self, run: Run, item: pytest.Item) -> None:
        self._item, self._calls = item, 0
        stacks = run.registry.stack_views
        self._watcher = Watcher(run.settings.workdir, stacks, run.known, run.workdir.tell)

    def __call__(
        self,
        command: Command,
        *,
        steps: int = DEFAULT_STEPS,
        strict: bool = False,
        resume: Command | None = None,
        same_as: Command | None = None,
        compiled: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        memory: float | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> Watched:
        """Do as `truestep watch` does, and fail the test unless the script is sound.

        With `check=False` the verdict is only returned, and is left out of the run's results.
        """
        __tracebackhide__ = True
        folder = Path(cwd).absolute() if cwd else None
        self._calls += check
        label = case_id(self._item) + f"#{self._calls}" * (self._calls > 1)
        try:
            watch = Watch(
                command, steps, strict, resume, same_as, compiled, timeout, memory, folder, env
            )
            watched = self._watcher.watch(watch, label)
        except SetupError as error:
            raise pytest.fail.Exception(f"truestep: {error}", pytrace=False) from None
        if check:
            self._item.stash.setdefault(_UNREPORTED, []).append(results_of(watched, label))
            if watched.status is not Status.SOUND:
                pytest.fail(f"{text.report(watched)}\nrerun: {watch.rerun()}", pytrace=False)
        return watched


def attach(item: pytest.Item, report: pytest.TestReport) -> None:
    """As plain data, which is all that xdist can serialise."""
    if results := item.stash.get(_UNREPORTED, None):
        report.truestep_watched = plain(results)  # type: ignore[attr-defined]
        results.clear()


def watched_in(report: pytest.TestReport) -> list[RunRecord]:
    return typed(getattr(report, "truestep_watched", []), list[RunRecord])
