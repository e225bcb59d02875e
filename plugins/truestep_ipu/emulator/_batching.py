"""Arguments and results: their nesting, their types, and their split into micro-batches."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterator, Sequence

import torch

from ._options import Settings
from ._types import Error, OutputMode, require

_DEVICE_FLOATS = {torch.float64: torch.float32, torch.bfloat16: torch.float16}


def map_leaves(function: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """Rebuild nested dicts, lists and tuples with ``function`` applied to each ``kind``."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return type(value)({key: map_leaves(function, item, kind) for key, item in value.items()})
    if isinstance(value, (list, tuple)):
        items = [map_leaves(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, f"{path}[{key!r}]" if path else str(key))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List the tensors of a nested value, in the order ``map_leaves`` visits them."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def device_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the floating-point type the device uses in place of one it lacks."""
    return _DEVICE_FLOATS.get(dtype, dtype)


def to_device(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy that holds only what the device's types can."""
    tensor = tensor.detach()
    if tensor.dtype == torch.int64:
        # The values are cut to 32 bits but the type stays, because CPU kernels index with int64.
        return tensor.int().long().contiguous()
    return tensor.to(device_dtype(tensor.dtype), memory_format=torch.contiguous_format, copy=True)


def in_memory_order(weight: torch.Tensor) -> torch.Tensor:
    """Return a view of a host weight as PopTorch sees it: by its address, without its strides."""
    weight = weight.detach()
    end = (weight.storage_offset() + weight.numel()) * weight.element_size()
    if end > weight.untyped_storage().nbytes():
        raise Error("PopTorch would read past the end of an expanded weight: make it contiguous")
    return weight.as_strided((weight.numel(),), (1,)).view(weight.shape)


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, (dict, list, tuple)):
        return f"a {type(value).__name__}"
    return type(value).__name__, value


class Call:
    """The arguments of one call, matched to the parameters of ``forward``."""

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        try:
            self._bound = signature.bind(*args, **kwargs)
        except TypeError as problem:
            raise Error(f"The arguments do not fit forward{signature}: {problem}") from None
        self._bound.apply_defaults()
        values = dict(_walk(dict(self._bound.arguments), ""))
        self.layout = {path: _describe(value) for path, value in values.items()}
        self.tensors = {path: t for path, t in values.items() if isinstance(t, torch.Tensor)}

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        """Return the positional and keyword arguments with each tensor replaced, in order."""
        remaining = iter(tensors)
        replaced = map_leaves(lambda _: next(remaining), self._bound.arguments)
        bound = inspect.BoundArguments(self._bound.signature, replaced)
        return bound.args, bound.kwargs

    def check_matches(self, compiled: dict[str, Any]) -> None:
        """Refuse arguments other than those compiled for: nothing is ever recompiled."""
        for path in {**compiled, **self.layout}:
            found, expected = self.layout.get(path, "absent"), compiled.get(path, "absent")
            if found != expected:
                raise Error(f"Argument mismatch: {path} is {found}, but was compiled as {expected}")

    def check_divisible(self, settings: Settings) -> None:
        """Refuse a tensor whose rows cannot be shared out among the micro-batches."""
        for path, tensor in self.tensors.items():
            rows = tensor.shape[0] if tensor.dim() else 1
            require(
                rows % settings.micro_batches == 0,
                f"{path} has {rows} rows, which is not a multiple of "
                f"{settings.device_iterations} device iterations x "
                f"{settings.gradient_accumulation} accumulation steps x "
                f"{settings.replication_factor} replicas",
            )


def micro_batch(tensors: Sequence[torch.Tensor], index: int, count: int) -> list[torch.Tensor]:
    """Copy block ``index`` of ``count`` equal blocks of rows to the device."""
    blocks = []
    for tensor in tensors:
        if count > 1:
            rows = tensor.shape[0] // count
            tensor = tensor.narrow(0, index * rows, rows)
        blocks.append(to_device(tensor))
    return blocks


class OutputStream:
    """Collects one output over a call, keeping what the output mode returns."""

    def __init__(self, mode: OutputMode) -> None:
        self._mode = mode
        self._blocks: dict[int, torch.Tensor] = {}

    def add(self, replica: int, value: torch.Tensor) -> None:
        """Take the value from one micro-batch."""
        key = len(self._blocks) if self._mode is OutputMode.All else replica
        if self._mode is OutputMode.Sum and key in self._blocks:
            self._blocks[key] = self._blocks[key] + value.detach()
        else:
            # A copy, because the value may be a view of a weight that is about to change.
            self._blocks[key] = value.detach().clone()

    def joined(self) -> torch.Tensor:
        """Join the blocks along dimension 0. A scalar is one row, unless it is alone."""
        blocks = list(self._blocks.values())
        result = blocks[0] if len(blocks) == 1 else torch.cat([torch.atleast_1d(b) for b in blocks])
        return (result.int() if result.dtype == torch.int64 else result).contiguous()
