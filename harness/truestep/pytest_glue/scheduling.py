"""Under xdist, cases that share traces and graphs go to one worker."""

from __future__ import annotations

import re

from xdist.scheduler import LoadScopeScheduling


class SharedTraceScheduling(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        """The target, configuration and workload; any other test is a scope of its own."""
        found = re.search(r"\[(\w+:\w+-\w+)-", nodeid)
        return found[1] if found else nodeid
