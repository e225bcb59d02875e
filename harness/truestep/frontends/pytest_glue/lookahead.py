"""Starting the next worker before a case has to wait for it."""

from __future__ import annotations

import pytest

from truestep.frontends.pytest_glue.outcomes import case_of
from truestep.runs.running.pool import WorkerPool

NEW_PROCESS = "truestep_new_process"
"""The marker of a check that replaces its worker."""
_CASES = 40


def look_ahead(workers: WorkerPool, item: pytest.Item) -> None:
    """Find the next case that replaces its worker, or that begins another configuration."""
    items, current = item.session.items, case_of(item)
    assert current is not None
    index = items.index(item)
    coming = [
        (later, case)
        for later in items[index + 1 : index + _CASES]
        if (case := case_of(later))
        and case.scope.selection is workers.selection
        and not case.why_not()
    ]
    for place, (later, case) in enumerate(coming):
        replaces = later.get_closest_marker(NEW_PROCESS) is not None
        if replaces or case.scope is not current.scope:
            specs = [c.specs[0] for _, c in coming[place:] if c.scope is case.scope]
            workers.anticipate(case.scope, specs, replaces)
            return
