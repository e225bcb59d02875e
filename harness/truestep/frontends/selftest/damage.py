"""Faults that hide a damaged checkpoint, around the stack's own checkpoint code."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from truestep.frontends.selftest.planted import Planted, no_place
from truestep.toolkit import new_checkpoint_folder
from truestep.trainer import Progress


class Forgiving(Planted):
    """Starts afresh after an error, as a script with a bare `except` does."""

    def load(self, path: Path, weights_only: bool) -> Progress:
        if self.setting == "weights_only" and not weights_only:
            return self.inner.load(path, weights_only)
        with contextlib.suppress(BaseException):  # torch's CheckpointException is no Exception
            return self.inner.load(path, weights_only)
        return Progress()


class QuietSave(Planted):
    def save(self, root: Path, progress: Progress) -> Path:
        with contextlib.suppress(Exception):
            return self.inner.save(root, progress)
        return new_checkpoint_folder(root, progress.step)


class RandomSkipped(Planted):
    """Keeps the host's random state in a file of its own, and goes on if that cannot be read."""

    def save(self, root: Path, progress: Progress) -> Path:
        if not (path := self.inner.save(root, progress)).is_dir():
            raise no_place("its checkpoint is one file")
        torch.save(torch.get_rng_state(), path / f"rng{self.context.rank}.host")
        return path

    def load(self, path: Path, weights_only: bool) -> Progress:
        with torch.random.fork_rng(devices=[]):
            progress = self.inner.load(path, weights_only)
        with contextlib.suppress(Exception):
            torch.set_rng_state(torch.load(path / f"rng{self.context.rank}.host"))
        return progress
