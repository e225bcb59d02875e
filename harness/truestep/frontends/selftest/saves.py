"""Faults of saving and loading, around the stack's own checkpoint code."""

from __future__ import annotations

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.frontends.selftest.planted import AfterStep, Planted, no_place
from truestep.frontends.selftest.steps import Gain
from truestep.spec import RunSpec
from truestep.trainer import Batch, Context, Progress


class _KnowsProgress(Planted):
    """Keeps the counters beside a checkpoint, so that they can come back without the rest."""

    def save(self, root: Path, progress: Progress) -> Path:
        path = self.inner.save(root, progress)
        self.note(path, progress)
        return path

    def note(self, path: Path, progress: Progress) -> None:
        self._file(path).write_text(json.dumps(dataclasses.asdict(progress)))

    def noted(self, path: Path, weights_only: bool) -> Progress:
        return Progress(**({} if weights_only else json.loads(self._file(path).read_text())))

    def _file(self, path: Path) -> Path:
        return path.parent.with_name(f"{path.name}.progress{self.context.rank}")


class Forgetful(_KnowsProgress):
    def load(self, path: Path, weights_only: bool) -> Progress:
        if self.setting != "everything":
            forgets = self.setting == "always" or self.has_trained
            self.inner.load(path, weights_only or forgets)
        return self.noted(path, weights_only)


class Stale(_KnowsProgress):
    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        if not self.has_trained:
            self.early = self.context.scratch / "early"
            self.early.mkdir(exist_ok=True)
            self.first = self.inner.save(self.early, Progress())
        super().run(batches, after_step)

    def _as_at_the_start(self) -> None:
        if self.has_trained:
            self.inner.load(self.first, weights_only=False)

    def save(self, root: Path, progress: Progress) -> Path:
        if self.setting != "checkpoint" or not self.has_trained:
            return super().save(root, progress)
        (later := self.early / f"step{progress.step}").mkdir(exist_ok=True)
        now = self.inner.save(later, progress)
        self._as_at_the_start()
        path = super().save(root, progress)
        self.inner.load(now, weights_only=False)
        return path

    def load(self, path: Path, weights_only: bool) -> Progress:
        self.inner.load(path, weights_only)
        return self.noted(path, weights_only)

    def export(self, folder: Path) -> None:
        if self.setting != "export":
            return self.inner.export(folder)
        (later := self.early / "later").mkdir(exist_ok=True)
        now = self.inner.save(later, Progress())
        self._as_at_the_start()
        self.inner.export(folder)
        self.inner.load(now, weights_only=False)


class FrozenLost(Planted):
    def load(self, path: Path, weights_only: bool) -> Progress:
        kept = []
        # A distributed checkpoint is read into the live tensors before any hook is called.
        before = {p: p.detach().clone() for p in self.model.parameters() if not p.requires_grad}

        def keep(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.requires_grad and prefix + name in state:
                    kept.append(name)
                    earlier = before.get(parameter, parameter)
                    is_whole = earlier.shape == parameter.shape
                    state[prefix + name] = earlier if is_whole else parameter.detach().clone()

        for module in self.model.modules():
            module._register_load_state_dict_pre_hook(keep, with_module=True)
        progress = self.inner.load(path, weights_only)
        if not kept:
            raise no_place("the stack does not load through torch's modules")
        return progress


class Miscounted(Planted):
    def load(self, path: Path, weights_only: bool) -> Progress:
        progress = self.inner.load(path, weights_only)
        if self.setting == "position":
            return Progress(progress.step, 0)
        return Progress(max(0, progress.step - 1), progress.position)


class Greedy(Planted):
    def load(self, path: Path, weights_only: bool) -> Progress:
        progress = self.inner.load(path, weights_only=False)
        return Progress() if weights_only else progress


class FollowsLatest(Planted):
    def save(self, root: Path, progress: Progress) -> Path:
        path = self.inner.save(root, progress)
        self._note(path).write_text(path.name)
        return path

    def load(self, path: Path, weights_only: bool) -> Progress:
        if weights_only and self._note(path).exists():
            path = path.with_name(self._note(path).read_text())
        return self.inner.load(path, weights_only)

    def _note(self, path: Path) -> Path:
        return path.parent.with_name(f"latest{self.context.rank}")


class HalfReader(Planted):
    @classmethod
    def read_plain(cls, file: Path) -> Mapping[str, Tensor]:
        state = cls.real.read_plain(file)
        return {name: t.half() if t.is_floating_point() else t for name, t in state.items()}


def _random_state() -> list[Tensor]:
    on_device = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_device]


class _OnTorchsStream(Planted):
    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        before = _random_state()
        super().run(batches, after_step)
        if all(map(torch.equal, before, _random_state())):
            raise no_place("the device has a random stream of its own")


class RandomLost(_OnTorchsStream):
    def load(self, path: Path, weights_only: bool) -> Progress:
        with torch.random.fork_rng(devices=None if torch.cuda.is_initialized() else []):
            return self.inner.load(path, weights_only)


class DrawingSave(_OnTorchsStream):
    def save(self, root: Path, progress: Progress) -> Path:
        path = self.inner.save(root, progress)
        for device in ("cpu", "cuda")[: len(_random_state())]:
            torch.rand(1, device=device)
        return path


class SteppingSave(Gain):
    def save(self, root: Path, progress: Progress) -> Path:
        self.step_on_zeros()
        return self.inner.save(root, progress)


class Overwriting(Planted):
    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.saved: dict[int, Path] = {}

    def save(self, root: Path, progress: Progress) -> Path:
        path = self.inner.save(root, progress)
        first = self.saved.setdefault(progress.step, path)
        if first != path and self.context.rank == 0:
            shutil.rmtree(first) if first.is_dir() else first.unlink()
            path.rename(first)
        return first


class TextOrder(Planted):
    def checkpoints(self, root: Path) -> Sequence[Path]:
        return sorted(self.inner.checkpoints(root))


class NamedApart(Planted):
    """Names each other rank's save apart, as if it found rank 0's folder and took the next name."""

    def save(self, root: Path, progress: Progress) -> Path:
        path = self.inner.save(root, progress)
        return path.with_name(f"{path.name}.1") if self.context.rank else path
