"""The fixture `truestep_watch`, and how its links get from a test to the run's results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from truestep.errors import SetupError
from truestep.frontends.pytest_glue.outcomes import case_id
from truestep.results.storage.records import RunRecord
from truestep.results.storage.results import plain, typed
from truestep.runs.running.run import Run
from truestep.watch.outside import text
from truestep.watch.outside.request import (
    DEFAULT_STEPS,
    DEFAULT_TIMEOUT,
    Command,
    Watch,
    limits,
    link_named,
    links_named,
)
from truestep.watch.outside.results import results_of
from truestep.watch.outside.verdict import Status, Watched
from truestep.watch.outside.watch import Watcher

_UNREPORTED = pytest.StashKey[list[RunRecord]]()


class WatchFixture:
    def __init__(self, run: Run, item: pytest.Item) -> None:
        self._item, self._calls, self._secrets = item, 0, run.secrets
        self._accepted = run.settings.accepted_gaps
        stacks, tell = run.registry.stack_views, run.workdir.tell
        self._watcher = Watcher(run.settings.workdir, stacks, run.known, tell, run.secrets)

    def __call__(
        self,
        command: Command,
        *,
        steps: int = DEFAULT_STEPS,
        strict: bool = False,
        resume: Command | None = None,
        same_as: Command | None = None,
        compiled: bool = False,
        timeout: str | float = DEFAULT_TIMEOUT,
        memory: str | float | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        allow_writes: bool = False,
        show_tokens: bool = False,
        accept_gap: str | Sequence[str] = (),
        check: bool = True,
    ) -> Watched:
        """Do as `truestep watch` does, and fail the test unless the script is sound.

        With `check=False` the verdict is only returned, and is left out of the run's results.
        """
        __tracebackhide__ = True
        folder = Path(cwd).absolute() if cwd else None
        self._calls += check
        label = case_id(self._item) + f"#{self._calls}" * (self._calls > 1)
        self._secrets.learn(command, resume, same_as, env=env)
        accepted = [accept_gap] if isinstance(accept_gap, str) else list(accept_gap)
        accepted += filter(link_named, (n.removesuffix(f"[{label}]") for n in self._accepted))
        try:
            asked = steps, strict, resume, same_as, compiled, *limits(timeout, memory)
            gaps = links_named(accepted)
            watch = Watch(command, *asked, folder, env, allow_writes, gaps, show_tokens)
            watched = self._watcher.watch(watch, label)
        except SetupError as error:
            raise pytest.fail.Exception(f"truestep: {error}", pytrace=False) from None
        if check:
            results = results_of(watched, self._secrets, label)
            self._item.stash.setdefault(_UNREPORTED, []).append(results)
            if watched.status is not Status.SOUND:
                pytest.fail(f"{text.report(watched)}\nrerun: {watch.rerun()}", pytrace=False)
        return watched


def attach(item: pytest.Item, report: pytest.TestReport) -> None:
    """Attach watched scripts' results to a report as plain data, all that xdist can serialise."""
    if results := item.stash.get(_UNREPORTED, None):
        report.truestep_watched = plain(results)  # type: ignore[attr-defined]
        results.clear()


def watched_in(report: pytest.TestReport) -> list[RunRecord]:
    return typed(getattr(report, "truestep_watched", []), list[RunRecord])
