"""Under xdist, cases that share traces and graphs go to one worker."""

from __future__ import annotations

import re
from typing import Any

from xdist.scheduler import LoadScopeScheduling


class SharedTraceScheduling(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        """A test's scope: a case's target, configuration and workload.

        Any other test is its own.
        """
        found = re.search(r"\[(\w+:\w+-\w+)-", nodeid)
        return found[1] if found else nodeid

    def _assign_work_unit(self, node: Any) -> None:
        """Assign long runs first, so that no worker is left alone with them at the end."""
        for scope, cases in self.workqueue.items():
            if any("test_convergence.py::" in case for case in cases):
                self.workqueue.move_to_end(scope, last=False)
                break
        super()._assign_work_unit(node)
