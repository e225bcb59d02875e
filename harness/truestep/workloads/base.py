"""What a workload is: a model, its loss and its rows."""

from __future__ import annotations

import abc
import contextlib
import functools
import hashlib
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, ContextManager, Mapping

import torch
from torch import Tensor, nn

from truestep.errors import Unsupported
from truestep.imports import resolve
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.trainer import Batch

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Layout:
    """Names of the modules that a target may recompute, place, split or mask."""

    blocks: tuple[str, ...] = ()
    after_blocks: str | None = None
    """The first module that runs after the last block."""
    embedding: str | None = None
    head: str | None = None
    """The linear layer that shares the embedding's weight."""
    maskable: tuple[str, ...] = ()
    """Parameters that the mask checks may mask."""
    switches: tuple[str, ...] = ()
    """Modules with a switch of their own for recompute, which `recompute_blocks` uses."""
    reused: bool = False
    """True if a pass calls some block more than once."""
    unused: bool = False
    """True if a pass may leave a trainable parameter without a gradient."""
    reentrant: bool = False
    """True if the model as given recomputes with a reentrant checkpoint."""
    pairs: tuple[tuple[str, str], ...] = ()
    """Linear layers with only an activation between them, across which a split can be kept."""


@dataclass(frozen=True)
class Stage:
    """One link of a model that is a chain. The first takes the inputs, the rest one tensor."""

    module: str
    """The only submodule that it uses."""
    run: Callable[[Any], Tensor] | None = None
    """By default the submodule itself."""


class Chain(nn.Module, abc.ABC):
    """A model that a pipeline can cut between any two of its stages."""

    @abc.abstractmethod
    def stages(self) -> list[Stage]: ...

    @abc.abstractmethod
    def score(self, output: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """The loss, from the last stage's output."""

    def forward(self, **inputs: Tensor) -> Tensor:
        value: Any = inputs
        for stage in self.stages():
            value = (stage.run or self.get_submodule(stage.module))(value)
        return self.score(value, inputs)


class Workload(abc.ABC):
    layout = Layout()
    smooth = True
    """False if a rounding error can flip an activation, as with ReLU."""
    reads_ahead = False
    """True for a masked model whose made-up labels are its next tokens, which it may well see."""
    known_gradient = False
    """True if the gradient does not depend on the weights, so a target need not show it."""

    @abc.abstractmethod
    def module(self, spec: RunSpec) -> nn.Module:
        """Build the model in fp32. torch's generator has been seeded."""

    @abc.abstractmethod
    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        """The `count` rows of batch `index`. Each tensor has rows along dimension 0."""

    def rows_for(self, spec: RunSpec, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        is_fixed = spec.one_shape and self.shapes() > 1
        return self.rows(spec.global_batch, spec.shape if is_fixed else index, generator)

    def shapes(self) -> int:
        """How many its batches have. They come in turn."""
        return 1

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        """The loss of a micro-batch, given the module's own `forward`."""
        loss: Tensor = forward(**inputs)
        return loss

    def plain_form(self, model: nn.Module) -> nn.Module:
        """The built model as the reference runs it, without kernels that are on trial."""
        return model

    def plain_kernels(self) -> ContextManager[Any]:
        """In force while the reference runs the plain form, forward and backward."""
        return contextlib.nullcontext()

    def fit_inputs(self, model: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The micro-batch as `model` can take it, now that a stack may have narrowed its types."""
        return inputs

    def tokens(self, inputs: Mapping[str, Tensor]) -> int:
        """How many predictions the loss of this micro-batch is the mean of."""
        if "labels" in inputs:
            return int((inputs["labels"] != IGNORED_LABEL).sum())
        return len(next(iter(inputs.values())))

    def open_export(self, folder: Path) -> tuple[nn.Module, list[str]]:
        """Open what `Trainer.export` wrote. Return the model and the names that did not load."""
        raise NotImplementedError

    def stages(self, model: nn.Module) -> tuple[list[Stage], Callable[..., Tensor]]:
        """For a workload with the trait "stages": those, and `loss(output, inputs)`."""
        assert isinstance(model, Chain)
        return model.stages(), lambda out, inputs: with_overflow(model.score(out, inputs), inputs)

    def build(self, spec: RunSpec) -> nn.Module:
        """The seeded model, whose `forward` takes a micro-batch and gives its loss."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed("weights", spec.seed, spec.weights_seed))
            model = self.module(spec)
        # A subclass, not a wrapper, so that tensors keep the plain model's names.
        plain: Any = type(model)

        def forward(module: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
            own = {name: tensor for name, tensor in inputs.items() if name != "overflow"}
            loss = self.loss(functools.partial(plain.forward, module), self.fit_inputs(module, own))
            return with_overflow(loss, inputs)

        members = {"forward": forward, "__module__": plain.__module__}
        model.__class__ = type(plain.__name__, (plain,), members)
        return model.train()

    def batch(self, spec: RunSpec, index: int) -> Batch:
        generator = torch.Generator().manual_seed(derive_seed("data", spec.seed, index))
        inputs = self.rows_for(spec, index, generator)
        if spec.overflow_step is not None:
            # One row, so that on several ranks the others must learn of the overflow.
            inputs["overflow"] = torch.zeros(spec.global_batch, dtype=torch.int32)
            inputs["overflow"][-1] = index + 1 == spec.overflow_step
        return Batch(index, inputs, spec)

    def masks(self, model: nn.Module, seed: int | None) -> dict[str, Tensor]:
        """Masks that keep about half of each maskable weight; none without a seed."""
        if seed is None:
            return {}
        generator = torch.Generator().manual_seed(derive_seed("masks", seed))
        return {
            name: torch.rand(model.get_parameter(name).shape, generator=generator) < 0.5
            for name in self.layout.maskable
        }


def with_overflow(loss: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    """The same loss, whose gradient is beyond even float32 if a row is marked to overflow."""
    if "overflow" not in inputs:
        return loss
    gain = inputs["overflow"].to(loss.dtype).sum() * 2.0**70
    return loss + (loss - loss.detach()) * gain * gain


def open_workload(info: WorkloadInfo) -> Workload:
    for module in info.requires:
        if importlib.util.find_spec(module) is None:
            raise Unsupported(f"workload {info.name} needs {module} in the target's interpreter")
    workload: Workload = resolve(info.factory)(**json.loads(info.arguments))
    return workload


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big") >> 1


def widen(tensor: Tensor) -> Tensor:
    """Take a 16-bit tensor to float32, and leave a wider one as it is."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def spread_weights(model: nn.Module) -> nn.Module:
    """Move weights off their usual start.

    Zero biases, unit gains and near-uniform attention hide whole classes of fault.
    """
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim < 2:
                parameter.add_(torch.randn(parameter.shape) * 0.1)
            else:
                parameter.copy_(torch.randn(parameter.shape) * 0.7 / parameter[0].numel() ** 0.5)
    return model
