"""Whether an executable really recomputes, read from PopART's IR."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any


class RecomputeEvidence:
    """An executable loaded from the cache has no IR, so the count is cached beside it."""

    def __init__(self, cache: Path, graph: object) -> None:
        sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        key = hashlib.sha256(b"".join([repr(graph).encode(), *sources])).hexdigest()[:20]
        self._file = cache / f"{key}.recomputed"

    def count(self, executor: Any) -> int | None:
        """How many operations are recomputed; None if that takes a compilation without cache."""
        try:
            graphs = json.loads(executor._debugGetPopartIR())
        except ValueError:
            return int(self._file.read_text()) if self._file.exists() else None
        operations = [operation for graph in graphs.values() for operation in graph]
        count = sum(op["attributes"].get("recompute") == "YES" for op in operations)
        draft = self._file.with_suffix(f".{os.getpid()}")
        draft.write_text(str(count))
        draft.replace(self._file)
        return count
