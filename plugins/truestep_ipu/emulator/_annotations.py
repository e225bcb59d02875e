"""What a model calls to guide compilation. Outside compilation these are plain torch."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ._capture import active_recorder
from ._recorder import Recorder
from ._types import Error, MatMulSerializationMode, require

_Layer = TypeVar("_Layer", bound=torch.nn.Module)


def isRunningOnIpu() -> bool:
    """Say whether forward is being compiled, which is the only time its Python code runs."""
    return active_recorder() is not None


class _BlockStart:
    """The forward pre-hook that ``BeginBlock`` installs."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id = user_id
        self._ipu_id = ipu_id

    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        recorder = active_recorder()
        if recorder is not None:
            recorder.begin_block(self._user_id or self, self._ipu_id)


def BeginBlock(
    layer_to_call: _Layer, user_id: str | None = None, ipu_id: int | None = None
) -> _Layer:
    """Run this layer, and everything after it up to the next block, on IPU ``ipu_id``."""
    if not isinstance(layer_to_call, torch.nn.Module):
        raise Error(f"BeginBlock needs a torch.nn.Module, not {layer_to_call!r}")
    if ipu_id is not None and (type(ipu_id) is not int or ipu_id < 0):
        raise Error(f"ipu_id must be an int from 0 up, not {ipu_id!r}")
    if any(isinstance(hook, _BlockStart) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("This module already begins a block: call removeBlocks first")
    layer_to_call.register_forward_pre_hook(_BlockStart(user_id, ipu_id))
    return layer_to_call


def removeBlocks(module: torch.nn.Module) -> None:
    """Undo ``BeginBlock`` on the module and all its layers."""
    for layer in module.modules():
        hooks = layer._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if isinstance(hook, _BlockStart)]:
            del hooks[key]


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Reduce ``x`` and mark the result as a loss."""
    require(reduction in ("sum", "mean", "none"), f"{reduction!r} is not sum, mean or none")
    if reduction != "none":
        x = x.sum() if reduction == "sum" else x.mean()
    recorder = active_recorder()
    if recorder is not None:
        recorder.mark_loss(x)
    return x


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Return the tensors, and make recomputation restart from here."""
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        # PopTorch does this too, so a list of one tensor comes back as a list of its rows.
        return type(tensors[0])(recomputationCheckpoint(*tensors[0]))
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("recomputationCheckpoint takes tensors only")
    recorder = active_recorder()
    if recorder is not None:
        recorder.checkpoint()
    return tensors[0] if len(tensors) == 1 else tensors


def _slices(
    recorder: Recorder, tensor: torch.Tensor, dim: int, factor: int, side: str
) -> list[torch.Tensor]:
    if factor < 1 or tensor.shape[dim] % factor:
        raise Error(f"The serialization factor {factor} must divide the size {tensor.shape[dim]}")
    size = tensor.shape[dim] // factor
    with recorder.labelled(f"MatMul_Slice{side}"):
        return [tensor.narrow(dim, index * size, size) for index in range(factor)]


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    """Compute ``lhs @ rhs``; on the device, as ``factor`` smaller products."""
    require(isinstance(mode, MatMulSerializationMode), f"{mode!r} is not a serialization mode")
    require(isinstance(factor, int), f"factor must be an int, not {factor!r}")
    require(isinstance(keep_precision, bool), f"keep_precision {keep_precision!r} is not a bool")
    recorder = active_recorder()
    if recorder is None or mode is MatMulSerializationMode.Disabled or factor == 1:
        return torch.matmul(lhs, rhs)
    if min(lhs.dim(), rhs.dim()) < 2:
        raise Error("Serializing a product with a vector is not emulated")
    if mode is MatMulSerializationMode.InputChannels:
        return torch.cat([part @ rhs for part in _slices(recorder, lhs, -2, factor, "Lhs")], -2)
    if mode is MatMulSerializationMode.OutputChannels:
        return torch.cat([lhs @ part for part in _slices(recorder, rhs, -1, factor, "Rhs")], -1)
    dtype = lhs.dtype
    if keep_precision:
        lhs, rhs = lhs.float(), rhs.float()
    pairs = zip(
        _slices(recorder, lhs, -1, factor, "Lhs"), _slices(recorder, rhs, -2, factor, "Rhs")
    )
    first, *rest = (left @ right for left, right in pairs)
    return sum(rest, first).to(dtype)
