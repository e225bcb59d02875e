"""The wrapper that ``trainingModel`` and ``inferenceModel`` return: all host-device traffic."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from typing import Any, Mapping

import torch

from . import optim
from ._batching import Call
from ._capture import named_weights
from ._executable import Executable
from ._host import HostLink, link_of
from ._hyperparameters import Hyperparameters, snapshot
from ._options import Options
from ._placement import acquire_ipus, release_ipus
from ._random import RandomStream
from ._types import Error, OutputMode, logger, require


class PoplarExecutor:
    """Runs a module on the emulated device. Other attributes are the module's."""

    def __init__(
        self, model: torch.nn.Module, options: Options | None, optimizer: optim.Optimizer | None
    ) -> None:
        self.model = model
        self.options = Options() if options is None else options
        if not isinstance(self.options, Options):
            raise Error(f"options must be Options, not {type(options)}")
        settings = self.options._freeze()
        if optimizer is None and settings.gradient_accumulation != 1:
            raise Error("An inference model needs gradientAccumulation 1: use deviceIterations")
        if settings.output_mode is OutputMode.Default:
            mode = OutputMode.All if optimizer is None else OutputMode.Final
            settings = dataclasses.replace(settings, output_mode=mode)
        self._settings = settings
        # Shallow, as in PopTorch: the top module's attributes are fixed now, its layers' are not.
        self._module = copy.copy(model)
        self._signature = inspect.signature(model.forward)
        self._executable: Executable | None = None
        self._attached = False
        self._lost_device = False
        self._anchored: dict[str, torch.Tensor] = {}
        self._rng_state = None if settings.random_seed is None else [settings.random_seed]
        self._link = HostLink(self.copyWeightsToHost)
        self._trained_version = 0
        self._optimizer = optimizer
        self._hyperparameters: Hyperparameters | None = None
        self._hyperparameters_pending = False
        self._optimizer_stale = False
        if optimizer is not None:
            self.setOptimizer(optimizer)
            self._link.watch(model)

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # Not set yet, while being copied.
            raise AttributeError(name)
        return getattr(self.model, name)

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise Error("The model is not compiled yet, or has been destroyed")
        return self._executable

    def isCompiled(self) -> bool:
        """Say whether there is an executable."""
        return self._executable is not None

    def isAttachedToDevice(self) -> bool:
        """Say whether the executable holds its IPUs."""
        return self._attached

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for a full-size batch and attach, without training."""
        call = Call(self._signature, args, kwargs)
        if self.isCompiled():
            logger.warning("The model is already compiled, so compile() does nothing")
            return
        executable = Executable(
            self._module, call, self._settings, self._hyperparameters, self._group_of()
        )
        acquire_ipus(executable, executable.ipus)
        self._executable, self._lost_device = executable, False
        if self._optimizer is not None:
            self._link.watch(self.model)
        self._load_device()

    def _group_of(self) -> dict[str, int]:
        names = {id(tensor): name for name, tensor in named_weights(self._module).items()}
        group_of = {}
        for index, group in enumerate(self._optimizer.param_groups if self._optimizer else []):
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise Error(
                        f"Optimizer group {index} has a tensor of shape {tuple(parameter.shape)} "
                        "that is not in the model: build the optimizer after replacing layers"
                    )
                group_of[names[id(parameter)]] = index
        return group_of

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run one batch, compiling and attaching first if need be."""
        if not self.isCompiled():
            self.compile(*args, **kwargs)
        if not self._attached:
            self.attachToDevice()
        if self._optimizer is None:
            self._follow_training()
        self._write_optimizer_state()
        executable = self._compiled()
        result, self._anchored = executable.run(Call(self._signature, args, kwargs))
        self._rng_state = executable.random.state
        self._link.stale = self._optimizer_stale = self._optimizer is not None
        return result

    def _follow_training(self) -> None:
        link = link_of(self.model)
        if link is not None:
            link.refresh()
            if link.version != self._trained_version:
                self.copyWeightsToDevice()
                self._trained_version = link.version

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """Return an anchored tensor from the latest call."""
        require(short_name in self._anchored, f"No call has returned an anchor {short_name!r}")
        return self._anchored[short_name]

    def getTensorNames(self) -> list[str]:
        """List the names of the executable's weights, gradients and optimizer state."""
        require(self.isCompiled(), "getTensorNames needs a compiled model")
        return self._compiled().tensor_names()

    def _debugGetPopartIR(self) -> str:
        return self._compiled().ir()

    def copyWeightsToHost(self) -> None:
        """Overwrite the module's parameters and buffers with the device's."""
        executable = self._compiled()
        self._link.stale = False
        executable.download(named_weights(self._module))
        self._link.version += 1

    def copyWeightsToDevice(self) -> None:
        """Overwrite the device's weights. Training that was never read back is lost."""
        executable = self._compiled()
        self._link.stale = False
        executable.upload(named_weights(self._module))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load the module's weights and, if attached, upload them."""
        self._link.refresh()
        result = self.model.load_state_dict(state_dict, strict)
        if self._attached:
            self.copyWeightsToDevice()
        return result

    def setOptimizer(self, optimizer: optim.Optimizer) -> None:
        """Send the optimizer's current hyperparameters, if they differ from those sent last."""
        if self._optimizer is None:
            raise Error("An inference model has no optimizer")
        hyperparameters = snapshot(optimizer)
        if self._executable is not None and self._hyperparameters is not None:
            hyperparameters.check_can_replace(self._hyperparameters)
        if optimizer is not self._optimizer:
            # The device keeps its moments unless the new optimizer brings some of its own.
            self._read_optimizer_state()
            self._optimizer._read_back = None
            optimizer._upload_pending = True
        self._optimizer = optimizer
        optimizer._read_back = self._read_optimizer_state
        if hyperparameters != self._hyperparameters:
            self._hyperparameters, self._hyperparameters_pending = hyperparameters, True
        if self._attached:
            self._write_optimizer_state()

    def _read_optimizer_state(self) -> None:
        device = self._executable.optimizer if self._executable else None
        host = self._optimizer
        if device and host and self._optimizer_stale and not host._upload_pending:
            host._saved = device.read()
            self._optimizer_stale = False

    def _write_optimizer_state(self) -> None:
        device, host = self._compiled().optimizer, self._optimizer
        if device is None or host is None or self._hyperparameters is None:
            return
        if self._hyperparameters_pending:
            device.set_hyperparameters(self._hyperparameters)
            self._hyperparameters_pending = False
        if host._upload_pending and None not in host._saved.values():
            device.write(host._saved)
        host._upload_pending = False
        self._optimizer_stale = True

    @property
    def rng_state(self) -> list[int] | None:
        """The device's random state, starting with the seed. No state dict includes it."""
        self._compiled()
        return None if self._rng_state is None else list(self._rng_state)

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        self._compiled().random = RandomStream(state)
        self._rng_state = list(state)

    def _load_device(self) -> None:
        self._attached = True
        self.copyWeightsToDevice()
        if self._rng_state is not None:
            self._compiled().random = RandomStream(self._rng_state)
        if self._optimizer is not None:
            self._optimizer._upload_pending = True
            self._write_optimizer_state()

    def attachToDevice(self) -> None:
        """Take IPUs again and upload the host's weights, optimizer state and random state."""
        executable = self._compiled()
        if self._attached:
            raise Error("The model is already attached to a device")
        if self._lost_device:
            raise Error("PopTorch would crash on a second attempt to attach: compile anew")
        self._lost_device = True  # until the next line has succeeded
        acquire_ipus(executable, executable.ipus)
        self._lost_device = False
        self._load_device()

    def detachFromDevice(self) -> None:
        """Read everything back and free the IPUs. The executable stays."""
        executable = self._compiled()
        if not self._attached:
            raise Error("The model is not attached to a device")
        self._link.refresh()
        self._read_optimizer_state()
        release_ipus(executable)
        self._attached = False

    def destroy(self) -> None:
        """Read back, free the IPUs and unwrap the module. Does nothing if never compiled."""
        if not self.isCompiled():
            return
        if self._attached:
            self.detachFromDevice()
        self._executable = None
        if self._optimizer is not None:
            self._link.release(self.model)


def _module_of(model: torch.nn.Module | PoplarExecutor) -> torch.nn.Module:
    module = model.model if isinstance(model, PoplarExecutor) else model
    if not isinstance(module, torch.nn.Module):
        raise Error(f"Only a torch.nn.Module can be wrapped, not {type(model)}")
    return module


def trainingModel(
    model: torch.nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Wrap a module whose forward computes its loss. Each call trains it."""
    module = _module_of(model)
    if link_of(module) is not None:
        raise RuntimeError("This module is already wrapped for training: destroy() that first")
    return PoplarExecutor(module, options, optimizer or optim.SGD(module.parameters(), lr=0.01))


def inferenceModel(
    model: torch.nn.Module | PoplarExecutor, options: Options | None = None
) -> PoplarExecutor:
    """Wrap a module to run forward only. Its train or eval mode is left as it is."""
    return PoplarExecutor(_module_of(model), options, None)
