"""The gradients of one operator call, as a call of its own that the judge can make again.

A compiler's backward pass cannot be seen call by call, and some stacks differentiate by themselves.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from truestep.capture.tape.arguments import operator_named, results_in, written_by

_GRADIENT = re.compile(r"autograd\.(\w+)_backward\.(\w+)", re.ASCII)


def gradient_of(operator: str) -> str:
    """The name of that call. Before the operator's own arguments it takes two lists: the gradient
    of each result, and the inputs whose gradients it gives.
    """
    _, name, overload = operator.split(".")
    return f"autograd.{name}_backward.{overload}"


def differentiated(name: str) -> str | None:
    """The operator of which `name` is the gradient, if it is one."""
    parts = _GRADIENT.fullmatch(name)
    return f"aten.{parts[1]}.{parts[2]}" if parts else None


def gradient_formula(name: str) -> Callable[..., Any] | None:
    operator = differentiated(name)
    return functools.partial(_gradients, operator_named(operator), None) if operator else None


class _Names(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(str(func.overloadpacket))
        return func(*args, **(kwargs or {}))


def backward_operators(name: str, args: Any, kwargs: Any) -> list[str]:
    """The operators with which torch computes these gradients."""
    names = _Names()
    _gradients(operator_named(differentiated(name)), names, *args, **kwargs)
    return list(dict.fromkeys(names.seen))


def _gradients(
    operator: Any,
    names: _Names | None,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> list[Tensor]:
    with torch.enable_grad():
        leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in wanted}
        written = set(map(id, written_by(operator, args, kwargs)))

        def given(value: Any) -> Any:
            own = leaves.get(id(value), value)
            return own.clone() if id(value) in written else own

        args, kwargs = tree_map(given, (args, kwargs))
        pairs = [
            (result, gradient.to(result.dtype))
            for result, gradient in zip(results_in(operator(*args, **kwargs)), incoming)
            if gradient is not None and result.requires_grad
        ]
        results, gradients = zip(*pairs)
        with names or torch.enable_grad():
            found = torch.autograd.grad(results, [*leaves.values()], gradients, allow_unused=True)
    return [torch.zeros_like(t) if own is None else own for t, own in zip(wanted, found)]
