"""``Options``: chained setters over a ``Settings`` record, frozen once a model is wrapped."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch

from ._types import AutoStage, Error, OutputMode, ReductionType, require

_NO_RECOMPUTATION = 0
_PIPELINE_RECOMPUTATION = 3


class PipelinedExecution:
    """Run the blocks as pipeline stages."""

    def __init__(self, auto_stage: AutoStage = AutoStage.SameAsIpu, /) -> None:
        if not isinstance(auto_stage, AutoStage):
            raise Error("Explicit stages are not emulated: pass an AutoStage")
        self.auto_stage = auto_stage


class ShardedExecution(PipelinedExecution):
    """Run the blocks one after another, each on its IPU."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values of every option, with PopTorch's defaults."""

    device_iterations: int = 1
    gradient_accumulation: int = 1
    replication_factor: int = 1
    reduction: ReductionType = ReductionType.Mean
    output_mode: OutputMode = OutputMode.Default
    anchors: tuple[tuple[str, str], ...] = ()
    pipelined: bool = True
    auto_stage: AutoStage = AutoStage.SameAsIpu
    auto_recomputation: bool = True
    auto_round_num_ipus: bool = False
    broadcast_buffers: bool = True
    partials_type: torch.dtype = torch.float32
    stochastic_rounding: bool = False
    use_ipu_model: bool = False
    profiling: bool = False
    random_seed: int | None = None
    cache_path: str | None = None

    @property
    def micro_batches(self) -> int:
        """How many micro-batches one call consumes."""
        return self.device_iterations * self.gradient_accumulation * self.replication_factor


def _count(name: str, value: int) -> int:
    require(type(value) is int and value >= 1, f"{name} must be a positive int, not {value!r}")
    return value


def _flag(name: str, value: bool) -> bool:
    require(isinstance(value, bool), f"{name} must be a bool, not {value!r}")
    return value


class _Section:
    """A group of setters, such as ``options.Training``, that writes through to its owner."""

    __slots__ = ("_options",)

    def __init__(self, options: Options) -> None:
        self._options = options


class _TrainingOptions(_Section):
    __slots__ = ()

    @property
    def gradient_accumulation(self) -> int:
        return self._options._settings.gradient_accumulation

    def gradientAccumulation(self, gradient_accumulation: int) -> _TrainingOptions:
        """Set how many micro-batches each replica adds up before an update."""
        steps = _count("gradient_accumulation", gradient_accumulation)
        self._options._change(gradient_accumulation=steps)
        return self

    def accumulationAndReplicationReductionType(
        self, reduction_type: ReductionType
    ) -> _TrainingOptions:
        """Choose between the mean and the sum of the micro-batch gradients."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(f"Use ReductionType.Mean or ReductionType.Sum, not {reduction_type!r}")
        self._options._change(reduction=reduction_type)
        return self


class _PrecisionOptions(_Section):
    __slots__ = ()

    def setPartialsType(self, dtype: torch.dtype) -> _PrecisionOptions:
        """Select another executable. The emulator's partial sums are float32 either way."""
        if dtype not in (torch.float16, torch.float32):
            raise ValueError(f"Partials are torch.float16 or torch.float32, not {dtype!r}")
        self._options._change(partials_type=dtype)
        return self

    def enableStochasticRounding(self, enabled: bool) -> _PrecisionOptions:
        """Round updated float16 weights up or down at random, without bias."""
        self._options._change(stochastic_rounding=_flag("enabled", enabled))
        return self


class _PopartOptions(_Section):
    __slots__ = ()

    def set(self, key: str, value: int) -> _PopartOptions:
        """Set a backend option. Only ``autoRecomputation`` is emulated."""
        known = (_NO_RECOMPUTATION, _PIPELINE_RECOMPUTATION)
        if key != "autoRecomputation" or type(value) is not int or value not in known:
            raise Error(f"{key}={value!r} is not emulated: only autoRecomputation 0 or 3 is")
        self._options._change(auto_recomputation=value == _PIPELINE_RECOMPUTATION)
        return self


class Options:
    """How a model is compiled and run. An option that is not defined here is an error."""

    __slots__ = ("_frozen", "_settings")

    def __init__(self) -> None:
        self._settings = Settings()
        self._frozen = False

    def _change(self, **values: Any) -> Options:
        if self._frozen:
            raise AttributeError("These Options are frozen because a model uses them: clone() them")
        self._settings = dataclasses.replace(self._settings, **values)
        return self

    def _freeze(self) -> Settings:
        self._frozen = True
        return self._settings

    @property
    def Training(self) -> _TrainingOptions:
        return _TrainingOptions(self)

    @property
    def Precision(self) -> _PrecisionOptions:
        return _PrecisionOptions(self)

    @property
    def _Popart(self) -> _PopartOptions:
        return _PopartOptions(self)

    @property
    def device_iterations(self) -> int:
        return self._settings.device_iterations

    @property
    def replication_factor(self) -> int:
        return self._settings.replication_factor

    def clone(self) -> Options:
        """Return a copy that can be edited."""
        other = Options()
        other._settings = self._settings
        return other

    def deviceIterations(self, device_iterations: int) -> Options:
        """Set how many updates, or inference batches, one call runs."""
        return self._change(device_iterations=_count("device_iterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Options:
        """Set how many copies of the model share each batch."""
        return self._change(replication_factor=_count("replication_factor", replication_factor))

    def outputMode(self, output_mode: OutputMode) -> Options:
        """Choose which micro-batches' outputs and anchors come back."""
        require(isinstance(output_mode, OutputMode), f"{output_mode!r} is not an OutputMode")
        return self._change(output_mode=output_mode)

    def randomSeed(self, random_seed: int) -> Options:
        """Seed the device's random stream and, as PopTorch does, the host's."""
        require(isinstance(random_seed, int), f"random_seed must be an int, not {random_seed!r}")
        self._change(random_seed=random_seed)
        torch.default_generator.manual_seed(random_seed)
        return self

    def useIpuModel(self, use_model: bool) -> Options:
        """Follow the vendor's simulator: no cache, no stochastic rounding, any number of IPUs."""
        return self._change(use_ipu_model=_flag("use_model", use_model))

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Options:
        """Keep one file for each distinct executable under ``path``; ``None`` turns this off."""
        return self._change(cache_path=None if path is None else os.fspath(path))

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        """Reserve the next power of two when the model needs some other number of IPUs."""
        return self._change(auto_round_num_ipus=_flag("auto_round_num_ipus", auto_round_num_ipus))

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        """Pass ``False`` to let each replica change its own buffers."""
        return self._change(broadcast_buffers=_flag("broadcast_buffers", broadcast_buffers))

    def enableProfiling(self, profile_dir: str | None = None) -> Options:
        """Accept the request. There is no device to profile, so nothing is written."""
        return self._change(profiling=True)

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Options:
        """Choose between a pipeline and sharding."""
        require(isinstance(strategy, PipelinedExecution), f"{strategy!r} is not a strategy")
        pipelined = not isinstance(strategy, ShardedExecution)
        return self._change(pipelined=pipelined, auto_stage=strategy.auto_stage)

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> None:
        """Ask for an internal tensor. As in PopTorch, the model's output mode is the one used."""
        anchors = {**dict(self._settings.anchors), short_name: long_name}
        self._change(anchors=tuple(anchors.items()))
