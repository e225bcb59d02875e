"""The state of a process that a call depends on, so that it can be made again and leave no mark."""

from __future__ import annotations

import contextlib
import hashlib
import random
from typing import Any, Iterable, Iterator

import numpy
import torch
from torch import Tensor

from truestep.capture.pieces.piece import Arithmetic
from truestep.capture.tape.calls import narrowing


def generators() -> list[Any]:
    """torch itself, and the module of each accelerator that has a random state."""
    vendors = getattr(torch._C, "_get_privateuse1_backend_name", str)()  # from torch 2.1
    devices = (getattr(torch, name, None) for name in ("cuda", "xpu", vendors))
    able = (device for device in devices if hasattr(device, "get_rng_state"))
    return [torch, *(device for device in able if getattr(device, "is_initialized", bool)())]


def random_state() -> str:
    states = [owner.get_rng_state() for owner in generators()]
    return hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).hexdigest()[:12]


def autocast_type(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        is_on = torch._C._is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_on else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def arithmetic_of(tensors: Iterable[Tensor]) -> Arithmetic:
    """The coarsest arithmetic that a call on these tensors may use, here and now."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    types = {tensor.dtype for tensor in floats if tensor.element_size() > 1}
    types.update(filter(None, map(autocast_type, {tensor.device.type for tensor in floats})))
    modes = {narrowing(name, tensor) for tensor in floats[:1] for name in ("mm", "conv")}
    narrowest = max({*types, torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)
    return Arithmetic(narrowest, tf32=any(modes))


class _RandomState:
    def __init__(self) -> None:
        self._torchs = [(owner, owner.get_rng_state()) for owner in generators()]
        self._others = random.getstate(), numpy.random.get_state()

    def restore(self) -> None:
        for owner, state in self._torchs:
            owner.set_rng_state(state)
        random.setstate(self._others[0])
        numpy.random.set_state(self._others[1])


class Conditions:
    """The random state and the autocast under which a call began."""

    def __init__(self, tensors: Iterable[Tensor], has_autocast: bool = True) -> None:
        self._random = _RandomState()
        devices = {tensor.device.type for tensor in tensors}
        self._autocast = {name: autocast_type(name) if has_autocast else None for name in devices}
        self.written: dict[int, tuple[Tensor, Tensor]] = {}
        """Tensors from outside that the call changed, each with a copy from before that."""

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_RandomState().restore)
            self._random.restore()
            for device, dtype in self._autocast.items():
                if dtype or autocast_type(device):
                    stack.enter_context(torch.autocast(device, dtype, bool(dtype), False))
            for tensor, before in self.written.values():
                stack.callback(tensor.data.copy_, tensor.detach().clone())
                tensor.data.copy_(before)
            yield
