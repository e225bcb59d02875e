"""Faults in when a mask acts, and in whose mask wins after a resume."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Mapping, Sequence

from torch import Tensor

from truestep.frontends.selftest.planted import AfterStep, Planted
from truestep.protocol.tensorfile import TensorFile, write_tensors
from truestep.trainer import Batch, Progress


class Ignored(Planted):
    def prune(self, masks: Mapping[str, Tensor]) -> None:
        if not self.has_trained:
            self.inner.prune(masks)


class Late(Planted):
    waiting: Mapping[str, Tensor] | None = None

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        self.waiting = masks

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        if self.waiting:
            super().run(batches[:1], after_step)
            self.inner.prune(self.waiting)
            self.waiting, batches = None, batches[1:]
        if batches:
            super().run(batches, after_step)


class NotRestored(Planted):
    own: Mapping[str, Tensor] | None = None

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        self.own = masks
        self.inner.prune(masks)

    def load(self, path: Path, weights_only: bool) -> Progress:
        progress = self.inner.load(path, weights_only)
        if self.own:
            self.inner.prune(self.own)
        return progress


class Restored(Planted):
    def _file(self, path: Path) -> Path:
        return path.parent.with_name(f"{path.name}.masks{self.context.rank}")

    def save(self, root: Path, progress: Progress) -> Path:
        path = self.inner.save(root, progress)
        write_tensors(self._file(path), self.context.momentum_masks)
        return path

    def load(self, path: Path, weights_only: bool) -> Progress:
        saved = dict(TensorFile.open(self._file(path)))
        context = dataclasses.replace(self.context, momentum_masks=saved)
        self.inner.close()
        self.inner = self.real(context.workload.build(self.spec), self.spec, context)
        return self.inner.load(path, weights_only)
