"""Faults that hide a damaged checkpoint, around the stack's own checkpoint code."""

from __future__ import annotations

import contextlib
from pathlib import Path

from truestep.selftest.planted import Planted
from truestep.toolkit import new_checkpoint_folder
from truestep.trainer import Progress


class Forgiving(Planted):
    """Starts afresh after an error, as a script with a bare `except` does."""

    def load(self, path: Path, weights_only: bool) -> Progress:
        if self.setting == "weights_only" and not weights_only:
            return self.inner.load(path, weights_only)
        with contextlib.suppress(Exception):
            return self.inner.load(path, weights_only)
        return Progress()


class QuietSave(Planted):
    def save(self, root: Path, progress: Progress) -> Path:
        with contextlib.suppress(Exception):
            return self.inner.save(root, progress)
        return new_checkpoint_folder(root, progress.step)
