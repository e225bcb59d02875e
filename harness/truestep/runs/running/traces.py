"""The traces that one target's cases share, up to a size."""

from __future__ import annotations

import shutil
from typing import NamedTuple

from truestep.errors import WorkerError
from truestep.protocol.messages import TrainerWrapper
from truestep.protocol.requests import Plan
from truestep.runs.planning.scope import Scope
from truestep.spec import RunSpec
from truestep.trace import Trace

_MOST_BYTES = 1 << 30


class Key(NamedTuple):
    wrapper: TrainerWrapper | None
    run: str
    turn: int = 0
    """Above zero for a run that is made again, to see whether a failure repeats."""


class Origin(NamedTuple):
    """All that it takes to make a trace again."""

    scope: Scope
    spec: RunSpec
    plan: Plan
    wrapper: TrainerWrapper | None

    def key(self, turn: int = 0) -> Key:
        workload = self.scope.workloads[self.spec.workload]
        return Key(self.wrapper, repr((self.scope.name, workload, self.spec, self.plan)), turn)


class TraceCache:
    def __init__(self) -> None:
        self._traces: dict[Key, tuple[Trace, int]] = {}
        self._errors: dict[Key, WorkerError] = {}
        self.origins: dict[str, Origin] = {}
        """By the name of each recorded trace's folder."""

    def __contains__(self, key: Key) -> bool:
        return key in self._traces or key in self._errors

    def find(self, key: Key) -> Trace | None:
        """The cached trace of a run, if any.

        If that run raised, this raises the same, since running it again would cost another worker.
        """
        if key in self._errors:
            raise self._errors[key]
        if key not in self._traces:
            return None
        self._traces[key] = self._traces.pop(key)
        return self._traces[key][0]

    def add(self, key: Key, trace: Trace) -> None:
        size = sum(file.stat().st_size for file in trace.folder.rglob("*") if file.is_file())
        self._traces[key] = trace, size

    def named(self, name: str) -> Trace:
        return next(trace for trace, _ in self._traces.values() if trace.folder.name == name)

    def add_error(self, key: Key, error: WorkerError) -> None:
        self._errors[key] = error

    def trim(self, keep_bytes: int = _MOST_BYTES) -> None:
        """Delete the traces used longest ago."""
        while sum(size for _, size in self._traces.values()) > keep_bytes:
            self._delete(next(iter(self._traces)))

    def leave(self, scope: Scope) -> None:
        """Delete all traces but those that were made early for the target's other scopes."""
        for key, (trace, _) in list(self._traces.items()):
            own = self.origins[name].scope if (name := trace.folder.name) in self.origins else scope
            if own is scope or own.selection is not scope.selection:
                self._delete(key)

    def forget(self, wrapper: TrainerWrapper) -> None:
        for key in [key for key in self._traces if key.wrapper == wrapper]:
            self._delete(key)

    def clear(self) -> None:
        self.trim(0)
        self._errors.clear()

    def _delete(self, key: Key) -> None:
        folder = self._traces.pop(key)[0].folder
        self.origins.pop(folder.name, None)
        shutil.rmtree(folder, ignore_errors=True)
