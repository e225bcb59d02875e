"""Sampling a large call: the same operator, given some rows of its inputs, gives those rows.

An axis is a dimension along which the results do not depend on each other. Each tensor of the
call gets a name for each of its dimensions that is one, and None for the others.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Mapping, Optional, Sequence, Tuple

import torch
from torch import Tensor

from truestep.capture.tape.arguments import tensors_in

Axes = Sequence[Optional[Hashable]]
Steps = Tuple[Tuple[int, int], ...]
_InputAxes = Callable[[str, int, Tensor], Axes]
"""An input's axes, from the argument's name, the tensor's place if in a list, and the tensor."""
_OutputAxes = Callable[[int, Tensor], Optional[Axes]]
"""A result's axes, from its place. None if it sums over an axis, so a sample cannot judge it."""

_ELEMENTWISE = re.compile(
    r"(_to_copy|copy|clone|fill|zero|where|masked_fill|native_dropout(_backward)?|lerp|addc..."
    r"|(gelu|silu|relu|elu|mish|leaky_relu|hard\w+|softplus)(_backward)?)_?"
)
_LISTS = re.compile(r"_foreach_(?!norm|max$|powsum|mm)\w+|_fused_(adamw?|sgd|adagrad)_")
_ALONG = re.compile(
    r"_(log_|safe_)?softmax(_backward_data)?|sum|mean|a?max|a?min|argm..|var|std|var_mean|topk"
    r"|sort|cumsum|logsumexp|linalg_vector_norm|any|all|cat"
)
_BATCHED = re.compile(r"convolution(_backward)?|\w*(pool[23]d|upsample_|_scaled_dot_product_)\w*")
_NOT_BATCHED = ("weight", "bias", "cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset")
_OPERANDS = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1"}
_STEPS = (1, 3, 7, 13, 31, 61, 127, 251, 509, 1021, 2039, 4093, 8191, 32749, 131071, 524287)
"""The steps of a cut: primes, so a sample meets every lane of a vector and place in a tile."""


def _from_the_right(tensor: Tensor) -> Axes:
    return range(-tensor.ndim, 0)


def _leading(tensor: Tensor, count: int) -> Axes:
    return [dim if dim < count else None for dim in range(tensor.ndim)]


def _last(tensor: Tensor) -> Axes:
    return [None] * (tensor.ndim - 1) + ["column"]


def _axes(operator: Any, named: Mapping[str, object]) -> tuple[_InputAxes, _OutputAxes] | None:
    name = operator.overloadpacket.__name__
    if getattr(torch.Tag, "pointwise", None) in operator.tags or _ELEMENTWISE.fullmatch(name):
        return lambda _, __, t: _from_the_right(t), lambda _, t: _from_the_right(t)
    if _LISTS.fullmatch(name):
        return _list_axes(named)
    if name in _OPERANDS:
        return _product_axes(_OPERANDS[name])
    if _ALONG.fullmatch(name) and named.get("dim") not in (None, []):
        return _other_axes(named)
    if name.startswith(("native_layer_norm", "_fused_rms_norm")):
        source, normalized = named["input"], named["normalized_shape"]
        if isinstance(source, Tensor) and isinstance(normalized, (list, tuple)):
            return _row_axes(source.ndim - len(normalized), first_only=name.endswith("backward"))
    if _BATCHED.fullmatch(name) or name == "nll_loss_backward":
        return _row_axes(1, first_only=not name.endswith(("attention_backward", "cpu_backward")))
    if name in ("embedding", "embedding_dense_backward"):
        return lambda key, _, t: () if key == "indices" else _last(t), lambda _, t: _last(t)
    return None


def _list_axes(named: Mapping[str, object]) -> tuple[_InputAxes, _OutputAxes]:
    def own(place: int, tensor: Tensor) -> Axes:
        return [(place, dim) for dim in _from_the_right(tensor)]

    return lambda key, place, t: () if isinstance(named[key], Tensor) else own(place, t), own


def _product_axes(left: str) -> tuple[_InputAxes, _OutputAxes]:
    def axes(key: str, _: int, tensor: Tensor) -> Axes:
        row, column = key not in ("mat2", "batch2"), key != left
        names = ["batch", "row" if row else None, "column" if column else None]
        return names[3 - tensor.ndim :]

    return axes, lambda place, tensor: axes("out", place, tensor)


def _other_axes(named: Mapping[str, object]) -> tuple[_InputAxes, _OutputAxes]:
    ndim = max(tensor.ndim for tensor in tensors_in(list(named.values())))
    dims = named["dim"] if isinstance(named["dim"], (list, tuple)) else [named["dim"]]
    every = [None if dim in dims or dim - ndim in dims else dim for dim in range(ndim)]

    def axes(_: int, tensor: Tensor) -> Axes:
        return every if tensor.ndim == ndim else [dim for dim in every if dim is not None]

    return lambda _, place, tensor: axes(place, tensor), axes


def _row_axes(count: int, first_only: bool) -> tuple[_InputAxes, _OutputAxes]:
    return (
        lambda key, _, t: () if key in _NOT_BATCHED else _leading(t, count),
        lambda place, t: None if place > (0 if first_only else 2) else _leading(t, count),
    )


@dataclass(frozen=True)
class Cut:
    steps: Mapping[Hashable, int]
    inputs: Mapping[int, Axes]
    """The axes of each input, by the tensor's `id`."""
    outputs: _OutputAxes

    def of_input(self, tensor: Tensor) -> Steps:
        return self._of(tensor, self.inputs[id(tensor)])

    def of_output(self, place: int, tensor: Tensor) -> Steps | None:
        axes = self.outputs(place, tensor)
        return None if axes is None else self._of(tensor, axes)

    def _of(self, tensor: Tensor, axes: Axes) -> Steps:
        """The start and the step along each dimension.

        They always take the last index, since tails are where kernels go wrong.
        """
        steps = [self.steps.get(axis, 1) if size else 1 for axis, size in zip(axes, tensor.shape)]
        steps += [1] * (tensor.ndim - len(steps))
        return tuple(((size - 1) % step, step) for size, step in zip(tensor.shape, steps))


def cut_to(most: int, operator: Any, named: Mapping[str, object], results: int) -> Cut | None:
    """A cut that brings the call under `most` bytes, or as near as it can. None if there is none.

    `results` is about how many bytes the whole call returns.
    """
    if (rule := _axes(operator, named)) is None:
        return None
    axes: dict[int, Axes] = {}
    sizes: dict[Hashable, int] = {}
    tensors: dict[int, Tensor] = {}
    for key, argument in named.items():
        for place, tensor in enumerate(tensors_in(argument)):
            own = list(rule[0](key, place, tensor))
            if axes.setdefault(id(tensor), own) != own:
                return None  # one tensor in two roles, as in `x @ x`
            tensors[id(tensor)] = tensor
            for axis, size in zip(own, tensor.shape):
                if axis is not None:
                    sizes[axis] = max(size, sizes.get(axis, 0))

    def kept(cut: Cut, tensor: Tensor) -> int:
        lengths = (-(-size // step) for size, (_, step) in zip(tensor.shape, cut.of_input(tensor)))
        return math.prod(lengths) * tensor.element_size()

    # Every axis is held to one length, which is halved until the call fits.
    length, whole = max(sizes.values(), default=1), None
    while True:
        steps = {
            axis: next((step for step in _STEPS if size <= step * length), size)
            for axis, size in sizes.items()
        }
        cut = Cut(steps, axes, rule[1])
        inputs = sum(kept(cut, tensor) for tensor in tensors.values())
        whole = whole or inputs or 1
        if length <= 1 or inputs + results * inputs / whole <= most:
            return cut
        length //= 2
