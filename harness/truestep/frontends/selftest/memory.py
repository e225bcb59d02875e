"""Faults that change no number: memory that is never given back."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.frontends.selftest.kernels import _lowest
from truestep.frontends.selftest.planted import AfterStep, Planted, no_place
from truestep.spec import RunSpec
from truestep.trainer import Batch, Context, Trainer


class _Leaking(Planted):
    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        self.kept: list[Tensor] = []
        inner = self.real(model, spec, context)
        if inner.memory_in_use() is None:
            inner.close()
            raise no_place("the target does not show its memory")
        return inner


class Hoarding(_Leaking):
    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        super().run(batches, after_step)
        self.kept += [next(self.model.parameters()).detach().clone() for _ in batches]


class _Workspaces(TorchDispatchMode):
    def __init__(self, kept: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kept = kept

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ == "native_layer_norm_backward":
            self._kept.append(args[0].new_zeros(1024))
        return func(*args, **(kwargs or {}))


class LeakyKernel(_Leaking):
    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        with _lowest(_Workspaces(self.kept)):
            super().run(batches, after_step)
