"""One call of an operator to try on a device, and the file that holds many.

A large example stores only the small tensors that its values are drawn from.
"""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from truestep.capture.tape.arguments import decode_argument, is_inexact, operator_named
from truestep.protocol.tensorfile import TensorFile, write_tensors

_EDGES = (0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 1e-4, -1e-4)
_PAST_32_BITS = 2**33 + 12_345
_HEAD, _TAIL = 32.0, 0.2
"""A sum's first term, and the share of it that all others add.

Spread over thousands of terms, each of those is lost to a 16-bit accumulator.
"""


@dataclass(frozen=True, eq=False)
class Operand:
    source: Tensor
    """OpInfo's own tensor."""
    shape: tuple[int, ...]
    fill: str = "drawn"
    """How it gets its values: one of `_FILLS`."""
    dim: int = 0
    """The dimension of a tail."""
    is_differentiable: bool = False

    def values(self, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        """A new, contiguous tensor, in `dtype` if the source is in float32."""
        values = _FILLS[self.fill](self, generator)
        if self.source.dtype == torch.float32 and not dtype.is_floating_point:
            # Away from zero, since it may be a divisor.
            values = values > 0 if dtype == torch.bool else values.abs().ceil().copysign(values)
        wanted = dtype if self.source.dtype == torch.float32 else self.source.dtype
        values = values.double().mul_(_PAST_32_BITS) if self.fill == "large" else values
        return values.to(wanted, memory_format=torch.contiguous_format, copy=True)


def _tiled(own: Operand, generator: torch.Generator) -> Tensor:
    if own.shape == own.source.shape:
        return own.source
    if len(own.shape) != own.source.ndim:
        flat = dataclasses.replace(own, source=own.source.flatten(), shape=(math.prod(own.shape),))
        return _tiled(flat, generator).view(own.shape)
    times = [-(-wanted // max(1, size)) for wanted, size in zip(own.shape, own.source.shape)]
    return own.source.repeat(times)[tuple(map(slice, own.shape))]


def _drawn(own: Operand, generator: torch.Generator) -> Tensor:
    """From the source's range, which keeps to the operator's domain."""
    if own.shape == own.source.shape or not own.source.is_floating_point():
        return _tiled(own, generator)
    low, high = map(float, own.source.aminmax())
    return torch.empty(own.shape).uniform_(low, high, generator=generator)


def _edges(own: Operand, generator: torch.Generator) -> Tensor:
    values = _drawn(own, generator).flatten().clone()
    low, high = map(float, own.source.aminmax())
    edges = torch.tensor([edge for edge in _EDGES if low <= edge <= high] + [math.nan])
    places = torch.randperm(len(values), generator=generator)[: len(edges)]
    values[places] = edges[-len(places) :].to(values.dtype)
    return values.view(own.shape)


def _tail(own: Operand, generator: torch.Generator, factors: int = 1) -> Tensor:
    """A first element and a long tail, for a sum of products of so many such factors."""
    values = torch.empty(own.shape).uniform_(0.5, 1.5, generator=generator)
    values.narrow(own.dim, 1, own.shape[own.dim] - 1).mul_(
        (_TAIL / own.shape[own.dim]) ** (1 / factors)
    )
    return values.mul_(_HEAD)


_FILLS: Mapping[str, Callable[[Operand, torch.Generator], Tensor]] = {
    "drawn": _drawn,
    "tiled": _tiled,
    "large": _drawn,
    "edges": _edges,
    "ties": lambda own, generator: (_drawn(own, generator) / 4).round(),
    "unread": lambda own, _: torch.full(own.shape, math.nan if is_inexact(own.source) else 1.0),
    "tail": _tail,
    "tail_of_products": lambda own, generator: _tail(own, generator, 2),
    "tail_of_powers": lambda own, generator: _tail(own, generator).log_(),
}


@dataclass(frozen=True, eq=False)
class Example:
    """A forward call. Autograd makes the backward calls from it."""

    operator: str
    """Its name with the overload, such as `aten.add.Tensor`."""
    args: Any
    kwargs: Any
    """Both are as `encode_argument` gives them; a tensor is a place in `operands`."""
    operands: tuple[Operand, ...]
    kind: str = "plain"
    """What is special about its sizes or values: a key of `WORDS`."""
    dtype: str = "float32"
    """The type that takes the place of float32."""
    layout: str = "contiguous"
    """How its tensors are to lie in the device's memory: see layouts.py."""
    backward: bool = False
    """Whether its backward pass is worth taking on a device that runs operators one by one."""

    @property
    def name(self) -> str:
        return self.operator.rpartition(".")[0]

    @property
    def function(self) -> Any:
        return operator_named(self.operator)

    def replace(self, **changes: Any) -> Example:
        return dataclasses.replace(self, **changes)

    def tensors(self, seed: int = 0) -> list[Tensor]:
        """A new, contiguous tensor on the CPU for each operand."""
        generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, self.dtype)
        return [operand.values(dtype, generator) for operand in self.operands]

    def arguments(
        self, tensors: Sequence[Any] | None = None, device: torch.device | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The call's arguments around these tensors, or new ones. A factory gets `device`."""
        given = self.tensors() if tensors is None else tensors

        def decoded(data: Any) -> Any:
            value = decode_argument(data, given.__getitem__)
            if value is torch.float32:
                return getattr(torch, self.dtype)
            return device if device and isinstance(value, torch.device) else value

        return list(map(decoded, self.args)), {k: decoded(v) for k, v in self.kwargs.items()}


WORDS = {
    "plain": "OpInfo's inputs",
    "ragged": "odd sizes",
    "long": "a long dimension",
    "huge": "millions of elements",
    "empty": "an empty dimension",
    "broadcast": "operands that are broadcast",
    "edges": "edge values and a NaN",
    "ties": "tied values",
    "large": "integers beyond 32 bits",
    "unread": "NaN in what it must not read",
    "tail": "a sum with a long tail",
}


@dataclass(frozen=True)
class Examples:
    calls: Sequence[Example]
    left_out: Mapping[str, str]
    """Why each operator, or each of OpInfo's entries, has no examples or lacks some."""


def write_examples(file: Path, examples: Examples) -> None:
    sources: dict[int, tuple[str, Tensor]] = {}

    def stored(own: Operand) -> list[object]:
        name, _ = sources.setdefault(id(own.source), (str(len(sources)), own.source))
        return [name, own.shape, own.fill, own.dim, own.is_differentiable]

    calls = [{**vars(own), "operands": list(map(stored, own.operands))} for own in examples.calls]
    write_tensors(file.with_suffix(".safetensors"), dict(sources.values()))
    file.write_text(json.dumps({"calls": calls, "left_out": examples.left_out}), encoding="utf-8")


def read_examples(file: Path) -> Examples:
    data = json.loads(file.read_text(encoding="utf-8"))
    sources = dict(TensorFile.open(file.with_suffix(".safetensors")))

    def example(call: Any) -> Example:
        own = (
            Operand(sources[name], tuple(shape), *rest) for name, shape, *rest in call["operands"]
        )
        return Example(**{**call, "operands": tuple(own)})

    return Examples(list(map(example, data["calls"])), data["left_out"])
