"""The places in torch at which a follower has to be told, and a mode for a host that has none."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.pieces.follower import Follower
from truestep.capture.tape.arguments import tensors_in
from truestep.capture.tape.own_backward import Listener, listening, replaced


@contextlib.contextmanager
def following_hooks(
    follower: Callable[[], Follower], wrap: Callable[[Any], Any] = lambda own: own
) -> Iterator[None]:
    """Have every hook for saved tensors go through the follower."""
    owner: Any = torch._C._autograd
    names = "_push_saved_tensors_default_hooks", "_pop_saved_tensors_default_hooks"
    real_push, real_pop = (getattr(owner, name) for name in names)

    def push(pack: Any, unpack: Any) -> None:
        recomputes = follower().recomputes
        hooks = recomputes.push_hooks(pack, unpack)
        try:
            real_push(*hooks)
        except RuntimeError:
            recomputes.pop_hooks()
            raise

    def pop() -> None:
        follower().recomputes.pop_hooks()
        real_pop()

    with replaced(owner, names[0], wrap(push)), replaced(owner, names[1], wrap(pop)):
        yield


def told_of(follower: Follower, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `torch.autograd.backward` or `grad`, with the follower told."""
    if follower.thread.is_paused:
        return real(*args, **kwargs)
    named = _signature(real).bind(*args, **kwargs).arguments
    seeds = named.get("grad_tensors", named.get("grad_outputs"))
    seeds = seeds if isinstance(seeds, (list, tuple)) else [seeds]
    roots = tensors_in([next(iter(named.values()))])
    with follower.backward(roots, seeds, is_partial=named.get("inputs") is not None):
        return real(*args, **kwargs)


_signature = functools.lru_cache(maxsize=None)(inspect.signature)


def _plainly(operator: Any, args: Any, kwargs: Any) -> Any:
    return operator(*args, **kwargs)


class _FollowingMode(TorchDispatchMode, Listener):
    def __init__(self, follower: Follower) -> None:
        TorchDispatchMode.__init__(self)
        Listener.__init__(self)
        self._follower = follower

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        follower = self._follower
        return run() if follower.thread.is_paused else follower.function(kind, args, run)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._follower.thread.is_paused:
            return func(*args, **(kwargs or {}))
        return self._follower.operator(func, args, kwargs or {}, _plainly)


@contextlib.contextmanager
def following(follower: Follower) -> Iterator[None]:
    """Have the follower see every pass in here."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mode := _FollowingMode(follower))
        stack.enter_context(listening(mode))
        stack.enter_context(following_hooks(lambda: follower))
        for name in ("backward", "grad"):
            own = functools.partial(told_of, follower, getattr(torch.autograd, name))
            stack.enter_context(replaced(torch.autograd, name, own))
        yield
