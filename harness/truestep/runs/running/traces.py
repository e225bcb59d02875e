"""The traces that one target's cases share, up to a size."""

from __future__ import annotations

import shutil
from typing import NamedTuple

from truestep.errors import WorkerError
from truestep.protocol.messages import TrainerWrapper
from truestep.trace import Trace

_MOST_BYTES = 1 << 30


class Key(NamedTuple):
    wrapper: TrainerWrapper | None
    run: str


class TraceCache:
    def __init__(self) -> None:
        self._traces: dict[Key, tuple[Trace, int]] = {}
        self._errors: dict[Key, WorkerError] = {}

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

    def add_error(self, key: Key, error: WorkerError) -> None:
        self._errors[key] = error

    def trim(self, keep_bytes: int = _MOST_BYTES) -> None:
        """Delete the traces used longest ago."""
        while sum(size for _, size in self._traces.values()) > keep_bytes:
            self._delete(next(iter(self._traces)))

    def forget(self, wrapper: TrainerWrapper) -> None:
        for key in [key for key in self._traces if key.wrapper == wrapper]:
            self._delete(key)

    def clear(self) -> None:
        self.trim(0)
        self._errors.clear()

    def _delete(self, key: Key) -> None:
        shutil.rmtree(self._traces.pop(key)[0].folder, ignore_errors=True)
