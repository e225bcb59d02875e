"""Using idle time for later cases: starting their workers, and making their runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import pytest

from truestep.frontends.pytest_glue.outcomes import case_of
from truestep.runs.judging.rehearsal import ARGUMENTS, Rehearsal
from truestep.runs.planning.scope import Case
from truestep.runs.running.client import TargetClient
from truestep.runs.running.pool import WorkerPool

NEW_PROCESS = "truestep_new_process"
"""The marker of a check that replaces its worker."""
REHEARSED = "truestep_rehearsed"
"""The marker of a check that does nothing but through its device, so it may be called ahead."""
_CASES = 40
_REHEARSAL = pytest.StashKey[Rehearsal | None]()

_Cases = Sequence[tuple[pytest.Item, Case]]


@contextlib.contextmanager
def looking_ahead(client: TargetClient, item: pytest.Item) -> Iterator[None]:
    items, current = item.session.items, case_of(item)
    assert current is not None
    index = items.index(item)
    coming = [
        (later, case)
        for later in items[index + 1 : index + _CASES]
        if (case := case_of(later))
        and case.scope.selection is client.workers.selection
        and case.scope.config.name not in client.stopped
        and not case.why_not()
    ]
    _start_a_worker(client.workers, current, [(item, current), *coming])
    is_wrapped = item.config.hook.pytest_truestep_wrap_trainer(item=item)
    # Any other check may time the target, or rely on what its last request left in the worker.
    if _rehearsal(client, item, current) and not is_wrapped:
        known = [_rehearsal(client, *own) for own in ((item, current), *coming)]
        client.coming = lambda: filter(None, (own.next_run() for own in known if own))
    try:
        yield
    finally:
        client.coming = tuple


def _start_a_worker(workers: WorkerPool, current: Case, coming: _Cases) -> None:
    """For the next case that replaces its worker, or that begins another configuration."""
    for place, (later, case) in enumerate(coming):
        replaces = later.get_closest_marker(NEW_PROCESS) is not None
        if replaces or case.scope is not current.scope:
            specs = [c.specs[0] for _, c in coming[place:] if c.scope is case.scope]
            workers.anticipate(case.scope, specs, replaces)
            return


def _rehearsal(client: TargetClient, item: pytest.Item, case: Case) -> Rehearsal | None:
    if _REHEARSAL not in item.stash:
        assert isinstance(item, pytest.Function)
        names = item._fixtureinfo.argnames
        is_plain = item.get_closest_marker(REHEARSED) and set(names) <= set(ARGUMENTS)
        # There is memory for a large model only because the target and the reference take turns.
        is_small = not any(case.scope.is_large(spec.workload) for spec in case.specs)
        is_fit = is_plain and is_small
        item.stash[_REHEARSAL] = Rehearsal(client, case, item.obj, names) if is_fit else None
    return item.stash[_REHEARSAL]
