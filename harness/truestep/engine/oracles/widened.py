"""Frozen weights for the exact model, each in float64 only while an operator uses it."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from truestep.capture.tape.arguments import written_by

_VIEWS = {"t", "transpose", "permute", "detach", "alias", "view", "expand", "select", "slice"}
_BLOCK = 1 << 19
"""A product widens so many elements at a time, which then stay in the cache."""


class Widened(Tensor):
    """Float64 to a model and to autograd, and stored as the target had it. It cannot be written."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> Widened:
        self: Widened = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), stored.storage_offset(), dtype=torch.float64
        )
        self.stored = stored
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _VIEWS and func is not torch.ops.aten.view.dtype:
            return Widened(func(args[0].stored, *args[1:], **kwargs))
        if func is torch.ops.aten.addmm.default and not kwargs and isinstance(args[2], Widened):
            return (args[1] @ args[2]).add_(args[0])
        if func is torch.ops.aten.embedding.default:
            return func(args[0].stored, *args[1:], **kwargs).double()
        if func is torch.ops.aten.mm.default and not isinstance(args[0], Widened):
            return _product(args[0], args[1].stored)
        if any(isinstance(tensor, Widened) for tensor in written_by(func, args, kwargs)):
            raise RuntimeError("the model writes to a frozen weight")
        return func(*tree_map(_whole, args), **tree_map(_whole, kwargs))


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """In blocks that each lie together in memory."""
    if not matrix.is_contiguous():
        blocks = matrix.split(max(64, _BLOCK // len(matrix)), 1)
        return torch.cat([rows @ block.double() for block in blocks], 1)
    result, count = rows.new_zeros(len(rows), matrix.shape[1]), max(64, _BLOCK // matrix.shape[1])
    for part, block in zip(rows.split(count, 1), matrix.split(count)):
        result.addmm_(part, block.double())
    return result


def _whole(value: Any) -> Any:
    return value.stored.double() if isinstance(value, Widened) else value


@contextlib.contextmanager
def widening(model: nn.Module, frozen: Iterable[nn.Parameter]) -> Iterator[None]:
    """In here the model has these weights in float64."""
    wide = {weight: nn.Parameter(Widened(weight.data), False) for weight in frozen}
    for weight, own in wide.items():
        vars(own).update(vars(weight))
    with contextlib.ExitStack() as stack:
        for module in model.modules() if wide else ():
            for name, held in module._parameters.items():
                if held in wide:
                    stack.callback(module._parameters.__setitem__, name, held)
                    module._parameters[name] = wide[held]
        yield
