"""Whether an executable really recomputes, read from PopART's IR."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


class RecomputeEvidence:
    """An executable loaded from the cache has no IR, so the count is cached beside it."""

    def __init__(self, folder: Path, trainer: type) -> None:
        self._file = folder / f"{trainer.__name__}.recomputed"

    def count(self, executor: Any) -> int | None:
        """How many operations are recomputed; None if that takes a compilation without cache."""
        try:
            graphs = json.loads(executor._debugGetPopartIR())
        except ValueError:
            return int(self._file.read_text()) if self._file.exists() else None
        operations = [operation for graph in graphs.values() for operation in graph]
        count = sum(op["attributes"].get("recompute") == "YES" for op in operations)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        draft = self._file.with_suffix(f".{os.getpid()}")
        draft.write_text(str(count))
        draft.replace(self._file)
        return count
