"""Sampling a large call: the same operator, given some rows of its inputs, gives those rows.

An axis is a dimension along which the results do not depend on each other. Each tensor of the
call gets a name for each of its dimensions that is one, and None for the others.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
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
_BATCHED = re.compile(r"convolution(_backward)?|\w*(pool[23]d|upsample_)\w*")
_NOT_BATCHED = ("weight", "bias")
_BY_QUERY = ("query", "out", "grad_out", "grad_out_", "logsumexp")
_INNER = "inner"
"""The axis that a product sums over. A cut along it changes the result, and not the gradients."""
_OPERANDS = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1"}
STEPS = (1, 3, 7, 13, 31, 61, 127, 251, 509, 1021, 2039, 4093, 8191, 32749, 131071, 524287)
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
        return _row_axes(1, first_only=True)
    if name.startswith("_scaled_dot_product_"):
        return _attention_axes(is_backward=name.endswith("backward"))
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


def _attention_axes(is_backward: bool) -> tuple[_InputAxes, _OutputAxes]:
    def axes(key: str, _: int, tensor: Tensor) -> Axes:
        if key in ("attn_mask", "attn_bias"):  # it is broadcast from the right
            return ["batch", "query head", None, None][4 - tensor.ndim :]
        if key in ("key", "value"):
            return ["batch", "key head"]
        return ["batch", "query head"] if key in _BY_QUERY else ()

    results = ("query", "key", "value") if is_backward else ("out",)
    return axes, lambda place, t: axes(results[place], 0, t) if place < len(results) else None


def _gradient_axes(
    operator: Any, named: Mapping[str, Any]
) -> tuple[_InputAxes, _OutputAxes] | None:
    """The axes along which an input's gradient can be cut, which are more than the results'."""
    name = operator.overloadpacket.__name__
    table: Mapping[str, Axes]
    if left := _OPERANDS.get(name):
        outer, results = _product_axes(left)

        def axes(key: str, place: int, tensor: Tensor) -> Axes:
            return [axis or _INNER for axis in outer(key, place, tensor)]

        return axes, results
    if name == "convolution" and named["groups"] == 1 and not named["transposed"]:
        table = {"input": ["row", _INNER], "weight": ["column", _INNER], "bias": ["column"]}
        return lambda key, *_: table[key], lambda *_: ["row", "column"]
    if "batch_norm" in name and not name.endswith("backward"):
        by_channel: Any = lambda *args: [None, "channel"][-args[-1].ndim :]  # noqa: E731
        return by_channel, by_channel
    if name.startswith("nll_loss"):
        return _row_axes(1, first_only=True)
    return _axes(operator, named)


@dataclass(frozen=True)
class Cut:
    steps: Mapping[Hashable, int]
    inputs: Mapping[int, Axes]
    """The axes of each input, by the tensor's `id`."""
    outputs: _OutputAxes
    tails: Mapping[Hashable, int] = field(default_factory=dict)
    """The axes of which only so many last indices are kept."""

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
        tails = [*map(self.tails.get, axes), *[None] * tensor.ndim]
        return tuple(
            (max(0, size - tail), 1) if tail else ((size - 1) % step, step)
            for size, step, tail in zip(tensor.shape, steps, tails)
        )


def cut_to(most: int, operator: Any, named: Mapping[str, object], results: int) -> Cut | None:
    """A cut that brings the call under `most` bytes, or as near as it can. None if there is none.

    `results` is about how many bytes the whole call returns.
    """
    return _cut(most, _axes(operator, named), named, results)


def cut_for_gradient(
    most: int, operator: Any, named: Mapping[str, object], of: Tensor
) -> Cut | None:
    """A cut of the call that still gives the input `of` its gradient, in the part that is kept."""
    largest = max(t.numel() * t.element_size() for t in tensors_in(list(named.values())))
    return _cut(most, _gradient_axes(operator, named), named, largest, of)


def _cut(
    most: int,
    rule: tuple[_InputAxes, _OutputAxes] | None,
    named: Mapping[str, object],
    results: int,
    of: Tensor | None = None,
) -> Cut | None:
    if rule is None:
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

    # The query heads that share a key head stay together.
    group = sizes.pop("query head", 1) // sizes.pop("key head", 1)
    heads: Mapping[Hashable, int] = {"query head": group, "key head": 1}
    if of is not None:
        # A gradient is summed over the axes that its input lacks.
        shown = {axis for axis, size in zip(axes[id(of)], of.shape) if size > 1} | {_INNER}
        heads = {} if shown.isdisjoint(heads) else heads
        sizes = {axis: size for axis, size in sizes.items() if axis in shown}

    def kept(cut: Cut, tensor: Tensor) -> int:
        parts = zip(tensor.shape, cut.of_input(tensor))
        lengths = (len(range(start, size, step)) for size, (start, step) in parts)
        return math.prod(lengths) * tensor.element_size()

    # Every axis is held to one length, which is halved until the call fits.
    length, whole = max(sizes.values(), default=1), None
    while True:
        steps = {
            axis: next((step for step in STEPS if size <= step * length), size)
            for axis, size in sizes.items()
        }
        cut = Cut(steps, axes, rule[1])
        inputs = sum(kept(cut, tensor) for tensor in tensors.values())
        whole = whole or inputs or 1
        if inputs + results * inputs / whole <= most:
            return cut
        if length <= 1:
            return Cut(steps, axes, rule[1], heads)
        length //= 2
