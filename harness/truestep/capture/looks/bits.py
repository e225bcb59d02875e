"""Keeping a look from changing any bit of a job's results.

Under any dispatch mode, a few of torch's composite operators and derivatives take another path,
which rounds otherwise. Those run with the mode off.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch import Tensor

from truestep.capture.pieces.nodes import nodes_below
from truestep.capture.tape.own_backward import replaced

Unobserved = Callable[[], ContextManager[None]]
_DERIVATIVES = (
    *("ProdBackward", "CumprodBackward", "MaskedFillBackward1"),
    *("LinalgDetBackward", "LinalgSlogdetBackward", "ScatterReduceBackward", "IndexReduceBackward"),
)
_SPECTRAL = ("svdvals", "eigvalsh", "cond", "matrix_norm", "matrix_rank", "norm")


def hide_derivatives(roots: Sequence[Tensor], unobserved: Unobserved) -> None:
    for node in nodes_below(roots):
        if type(node).__name__.startswith(_DERIVATIVES):
            stack = contextlib.ExitStack()
            node.register_prehook(lambda _, stack=stack: stack.enter_context(unobserved()))
            node.register_hook(lambda *_, stack=stack: stack.close())


def _has_a_matrix(args: Sequence[Any], kwargs: Any) -> bool:
    """With gradients, the path is the same either way."""
    first = next(iter((*args, *kwargs.values())), None)
    is_a_matrix = isinstance(first, Tensor) and first.ndim > 1
    return is_a_matrix and not (first.requires_grad and torch.is_grad_enabled())  # type: ignore[union-attr]


def _smooths_weighted_labels(args: Sequence[Any], kwargs: Any) -> bool:
    return len(args) > 5 and args[2] is not None and bool(args[5])


@contextlib.contextmanager
def hiding_composites(unobserved: Unobserved, is_compiled: bool) -> Iterator[None]:
    """A compiler would take a replaced function for a reason to compile again."""

    def hidden(real: Any, differs: Callable[[Sequence[Any], Any], bool]) -> Any:
        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            with unobserved() if differs(args, kwargs) else contextlib.nullcontext():
                return real(*args, **kwargs)

        return call

    places: list[tuple[Any, str, Any]] = [
        (torch._C._nn, "cross_entropy_loss", _smooths_weighted_labels),
        *((torch.linalg, name, _has_a_matrix) for name in _SPECTRAL),
        (torch._VF, "nuclear_norm", _has_a_matrix),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, differs in places[: 1 if is_compiled else None]:
            stack.enter_context(replaced(owner, name, hidden(getattr(owner, name), differs)))
        yield
