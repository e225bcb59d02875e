"""What a plugin implements in the worker."""

from __future__ import annotations

import abc
import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, Mapping, Sequence

from truestep.errors import SetupError
from truestep.imports import resolve
from truestep.numerics import Numerics
from truestep.spec import RunSpec
from truestep.target import Backend

if TYPE_CHECKING:
    from torch import Tensor, nn

    from truestep.workloads.base import Workload


@dataclass(frozen=True)
class Batch:
    """The rows of one step for all replicas, in the order [accumulation, replica, row]."""

    index: int
    inputs: Mapping[str, Tensor]
    spec: RunSpec

    def micro_batches(self, replica: int = 0) -> list[dict[str, Tensor]]:
        rows, replicas = self.spec.micro_batch, self.spec.replicas
        starts = [(turn * replicas + replica) * rows for turn in range(self.spec.accumulation)]
        return [
            {name: tensor[start : start + rows] for name, tensor in self.inputs.items()}
            for start in starts
        ]


@dataclass(frozen=True)
class Progress:
    """How far a run has come. `save` stores it and `load` gives it back."""

    step: int = 0
    position: int = 0
    """The index of the next batch."""


@dataclass(frozen=True)
class Site:
    """How the user set the target up, for `Trainer.backend` to check."""

    options: Mapping[str, str]
    python_given: bool = False
    """`--target-python` points to the real stack, so no stand-in may run unasked."""
    data: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """`Config.data` of each configuration in the run, by its name."""


@dataclass(frozen=True)
class Context:
    """What a trainer may need besides the model and the spec."""

    config: str
    options: Mapping[str, str]
    workload: Workload
    example: Batch
    seed: int
    """For the device's random stream. torch's own is already seeded with it."""
    cache: Path
    """A folder that outlives the run, for compiled graphs."""
    scratch: Path
    """A folder for this request alone, which all ranks share."""
    observed: bool = True
    """Whether tensors will be read after each step."""
    rank: int = 0
    ranks: int = 1
    data: Mapping[str, Any] = field(default_factory=dict)
    momentum_masks: Mapping[str, Tensor] = field(default_factory=dict)
    compiling: Callable[[], ContextManager[Any]] = contextlib.nullcontext
    """Time spent under `with context.compiling():` has its own limit and is reported apart."""
    profile: Path | None = None
    """Set when this trainer is built to be profiled, for a stack that must know as it compiles."""
    doing: Callable[[str], ContextManager[Any]] = contextlib.nullcontext
    """A long wait under `with context.doing("flashing the card"):` is shown in those words."""
    timed: bool = False
    """It is built for a benchmark or a profile, so it should run as users train."""

    @property
    def replica(self) -> int:
        """Whose rows this rank trains on. It is the rank, unless a replica has several."""
        return self.rank * self.example.spec.replicas // self.ranks


class Trainer(abc.ABC):
    """Trains `model` on a target. `model(inputs)` gives the loss of one micro-batch.

    Tensors go by the plain model's names and shapes, and may be on any device. Every rank makes
    the same calls in the same order, so a method may use collectives.
    """

    numerics = Numerics()
    checkpoint_classes: Sequence[str] = ()
    """The classes in its checkpoints' pickles, as `module.Class`, beside tensors and plain data.

    A kept checkpoint that names any other is refused. List those of earlier releases too.
    """
    repeat_with = ""
    """How a script that repeats a wrong call reaches this stack's compiler.

    It is `torch.compile:BACKEND`, or a module whose `gradients(loss, weights, others)` builds
    `loss(*weights, *others)` and gives each weight's gradient.
    """

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        self.model = model
        self.spec = spec
        self.context = context

    @classmethod
    @abc.abstractmethod
    def backend(cls, site: Site) -> Backend:
        """Find the stack and the device, or raise `SetupError` with the cure."""

    def step(self, batch: Batch) -> float:
        """Make one update, and return the mean loss of the micro-batches that this process saw."""
        raise NotImplementedError(f"{type(self).__name__} must define step() or run()")

    @abc.abstractmethod
    def weights(self) -> Mapping[str, Tensor]:
        """Parameters and buffers as `state_dict` names them, with any mask applied."""

    @abc.abstractmethod
    def save(self, root: Path, progress: Progress) -> Path:
        """Write a checkpoint under `root` with the stack's own code, and return its path."""

    @abc.abstractmethod
    def load(self, path: Path, weights_only: bool) -> Progress:
        """Restore what `save` wrote. Weights alone give `Progress()`."""

    def run(self, batches: Sequence[Batch], after_step: Callable[[float | None], None]) -> None:
        """Train on the batches. A stack that owns its loop overrides this in place of `step`.

        Call `after_step` once for each step, with None for a loss that was not fetched. In an
        observed run it reads the trainer's tensors.
        """
        for batch in batches:
            if (loss := self.step(batch)) is None:
                raise SetupError("Trainer.step gave None; it must give the step's loss, as a float")
            after_step(loss)

    def gradients(self) -> Mapping[str, Tensor]:
        """The last step's gradients: averaged over micro-batches and replicas, and unscaled."""
        return {}

    def master_weights(self) -> Mapping[str, Tensor]:
        """The wide copies that the optimizer updates, where there are any."""
        return {}

    def optimizer_state(self) -> Mapping[str, Mapping[str, Tensor]]:
        """Slot, then tensor name. Those in `spec.algorithm.slots` meet the CPU's."""
        return {}

    def loss_scale(self) -> float:
        """The scale that the next step will use."""
        return self.spec.first_loss_scale

    def evaluate(self, batch: Batch) -> float:
        """The mean loss of this process's micro-batches in evaluation mode."""
        raise NotImplementedError

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        """From now on keep each named weight at zero wherever its mask is False."""
        raise NotImplementedError

    def masks(self) -> Mapping[str, Tensor]:
        """The momentum or weight masks in force."""
        return {}

    def export(self, folder: Path) -> None:
        """Write a folder that transformers' `from_pretrained` opens."""
        raise NotImplementedError

    def plain_weights(self, checkpoint: Path) -> Mapping[str, Tensor]:
        """A checkpoint's weights as a plain model's state, for another stack to go on from.

        Override it where the stack has a converter of its own, which is then on trial.
        """
        self.load(checkpoint, weights_only=True)
        return {**self.weights(), **self.master_weights()}

    @classmethod
    def read_plain(cls, file: Path) -> Mapping[str, Tensor]:
        """Open a state that `torch.save` wrote. Override it where the stack has its own reader."""
        state: Mapping[str, Tensor] = resolve("torch:load")(file, weights_only=True)
        return state

    @classmethod
    def pickles_in(cls, file: Path) -> Iterable[bytes]:
        """The pickles in a kept file, if it has a format of the stack's own that hides them.

        It must not unpickle anything. Raise `ValueError` to refuse the file.
        """
        return ()

    def checkpoints(self, root: Path) -> Sequence[Path]:
        """The checkpoints under `root`, the one that a resume would choose last."""
        raise NotImplementedError

    def activity(self) -> Mapping[str, int]:
        """How often each feature acted, counted from the stack. Zero fails the case.

        truestep counts "recompute" itself where Python runs each forward pass.
        """
        return {}

    @classmethod
    def counts_recompute(cls, config: str) -> bool:
        """True if `activity` has "recompute", so that truestep adds no hooks to the model."""
        return False

    def notes(self) -> Sequence[str]:
        """Lines for the report, such as which layer sits on which device."""
        return ()

    def time_calls(self, batches: Sequence[Batch]) -> Sequence[float]:
        """Train on the batches, and give the seconds of each `spec.device_iterations` of them.

        A stack whose loop is slow to start overrides this, and reads the clock inside one loop.
        """
        seconds, steps = [], self.spec.device_iterations
        for start in range(0, len(batches), steps):
            self.synchronize()
            began = time.perf_counter()
            self.run(batches[start : start + steps], lambda loss: None)
            self.synchronize()
            seconds.append(time.perf_counter() - began)
        return seconds

    def profiling(self, folder: Path) -> ContextManager[Any]:
        """Write the stack's own profile of the steps inside to `folder`: by default torch's."""
        file = str(folder / f"rank{self.context.rank}.trace.json")
        profiler: ContextManager[Any] = resolve("torch.profiler:profile")(
            record_shapes=True, on_trace_ready=lambda done: done.export_chrome_trace(file)
        )
        return profiler

    def peak_memory(self) -> int | None:
        """The most bytes that the device has held since this trainer was built."""
        return None

    def memory_in_use(self) -> int | None:
        """The bytes that the device holds now, without what an allocator only keeps for reuse.

        If it grows from step to step, the check of memory fails. None makes that unsupported.
        """
        return None

    def trips_to_host(self, batches: Sequence[Batch]) -> Mapping[str, int] | None:
        """Train on the batches, and count each operator's calls that went through the host.

        None, without training, says that the device does not show them.
        """
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device, before a clock is read."""

    def close(self) -> None:  # noqa: B027
        """Free the device. Called after errors too."""
