"""A trainer around any plugin's own. It uses only the contract, so it fits a vendor's too."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, ClassVar, Mapping, Sequence

from torch import Tensor, nn

from truestep.errors import Unsupported
from truestep.frontends.selftest.catalog import BY_NAME, NO_PLACE
from truestep.imports import resolve
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trainer import Batch, Context, Progress, Site, Trainer

AfterStep = Callable[[Any], None]
_PASSED_ON = (
    *("gradients", "master_weights", "optimizer_state", "loss_scale", "evaluate", "prune"),
    *("masks", "export", "checkpoints", "activity", "notes", "synchronize", "close"),
    *("memory_in_use", "trips_to_host"),
)


def with_fault(real: type[Trainer], name: str) -> type[Trainer]:
    fault = BY_NAME[name]
    lever = resolve(f"truestep.frontends.selftest.{fault.lever}")
    return type(real.__name__, (lever,), {"real": real, "setting": fault.setting})


def no_place(reason: str) -> Unsupported:
    return Unsupported(f"{NO_PLACE}{reason}")


class Planted(Trainer):
    """A trainer around the real one, healthy until a subclass changes something."""

    real: ClassVar[type[Trainer]]
    setting: ClassVar[Any]

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.inner = self.build(model, spec, context)
        self.numerics, self.repeat_with = self.inner.numerics, self.inner.repeat_with
        self.has_trained = False

    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        return self.real(model, spec, context)

    @classmethod
    def backend(cls, site: Site) -> Backend:
        return cls.real.backend(site)

    @classmethod
    def counts_recompute(cls, config: str) -> bool:
        return cls.real.counts_recompute(config)

    @classmethod
    def read_plain(cls, file: Path) -> Mapping[str, Tensor]:
        return cls.real.read_plain(file)

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        self.has_trained = True
        self.inner.run(batches, after_step)

    def weights(self) -> Mapping[str, Tensor]:
        return self.inner.weights()

    def save(self, root: Path, progress: Progress) -> Path:
        return self.inner.save(root, progress)

    def load(self, path: Path, weights_only: bool) -> Progress:
        return self.inner.load(path, weights_only)


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.inner, name)(*arguments)


for _name in _PASSED_ON:
    setattr(Planted, _name, _passed_on(_name))
