"""Noticing where a model brings its own backward pass: a custom function, or a recompute."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks


class Listener:
    def __init__(self) -> None:
        self.has_functions = self.recomputes = False
        self.no_grad_depth = 0
        """How many `torch.no_grad` blocks are open, which counts where gradients are off anyway."""

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Called in place of each `Function.apply`, which `run` carries out."""
        self.has_functions = True
        return run()

    def hooked(self, tensor: torch.Tensor, *_: Any) -> None:
        """Called as a tensor is given a hook."""


def is_recompute(kind: type, args: tuple[Any, ...]) -> bool:
    """Whether a function is a reentrant checkpoint, such as torch's, DeepSpeed's or Megatron's."""
    return "checkpoint" in kind.__name__.lower() and bool(args) and callable(args[0])


@contextlib.contextmanager
def listening(listener: Listener, wrap: Callable[[Any], Any] = lambda own: own) -> Iterator[None]:
    """`wrap` is applied to each function that is put into torch."""

    # Below `Function.apply`, since models bind that to a name of their own as they are imported.
    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        run = super(_SingleLevelFunction, kind).apply
        return listener.function(kind, args, functools.partial(run, *args, **kwargs))

    def hooks_saved_tensors(*_: Any) -> None:
        listener.recomputes = True

    def deepen(by: int, *_: Any) -> None:
        listener.no_grad_depth += by

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(_SingleLevelFunction, "apply", classmethod(wrap(apply))))
        for owner, name, notice in (
            (saved_tensors_hooks, "__enter__", hooks_saved_tensors),
            (torch.no_grad, "__enter__", functools.partial(deepen, 1)),
            (torch.no_grad, "__exit__", functools.partial(deepen, -1)),
            (torch.Tensor, "register_hook", listener.hooked),
        ):
            stack.enter_context(replaced(owner, name, wrap(_before(getattr(owner, name), notice))))
        yield


def _before(real: Any, notice: Callable[..., None]) -> Any:
    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        notice(*args)
        return real(*args, **kwargs)

    return method


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
