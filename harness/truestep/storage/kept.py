"""Traces with their checkpoints, kept for another release of the stack to resume."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from truestep.errors import SetupError, Unsupported


def keep(trace: Path, versions: Mapping[str, str], kept: Path) -> None:
    try:
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(trace, kept)
        (kept / "versions.json").write_text(json.dumps(versions))
    except OSError as error:
        raise SetupError(f"{kept} cannot be written: {error}") from None


def fetch(kept: Path, folder: Path) -> dict[str, str]:
    """Copy a kept trace to `folder`, and return the versions under which it was made."""
    if not (kept / "versions.json").exists():
        raise Unsupported("the earlier run kept no checkpoint for this case")
    shutil.copytree(kept, folder)
    return dict(json.loads((folder / "versions.json").read_text()))
