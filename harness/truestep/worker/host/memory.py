"""Reading a device's memory, and finding the operators that keep some."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import gc
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from truestep.capture.tape.samples import main_type
from truestep.errors import SetupError
from truestep.protocol.requests import Leak
from truestep.trainer import Trainer


def in_use(trainer: Trainer) -> int:
    trainer.synchronize()
    count: Any = trainer.memory_in_use()
    try:
        return int(count)
    except (TypeError, ValueError):
        raise SetupError(
            f"Trainer.memory_in_use gave {type(count).__name__}; it must give a number of bytes"
        ) from None


class Keepers(TorchDispatchMode):
    """Makes each kind of call once more, on copies, and sees what stays when all is dropped.

    So neither a result's size nor an allocator's rounding has to be known.
    """

    def __init__(self, in_use: Callable[[], int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._in_use = in_use
        self._kept: dict[tuple[Any, str], Leak] = {}
        self._counts: collections.Counter[tuple[Any, str]] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = str(func.overloadpacket)
        tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
        is_plain = all(type(t) in (Tensor, torch.nn.Parameter) for t in tensors)
        # A collective must be called as often on every rank.
        if is_plain and "c10d" not in name and not name.startswith("profiler."):
            types = [str(tensor.dtype).partition(".")[2] for tensor in tensors]
            words = ", ".join(f"{kind}{list(t.shape)}" for kind, t in zip(types, tensors[:8]))
            if (func, words) not in self._kept:
                kept = self._kept_by(func, args, kwargs)
                if kept > 0:  # unless it is the copying that keeps it
                    kept -= self._kept_by(lambda *a, **k: None, args, kwargs)
                self._kept[func, words] = Leak(name, main_type(types), words, kept, 1)
            self._counts[func, words] += 1
        return func(*args, **kwargs)

    def _kept_by(self, call: Callable[..., object], args: Any, kwargs: Any) -> int:
        def copy(value: object) -> object:
            return value.clone() if isinstance(value, Tensor) else value

        was_on = gc.isenabled()
        gc.disable()  # so that all the call's garbage is young, and quick to collect
        try:
            gc.collect(0)
            before = self._in_use()
            with contextlib.suppress(Exception):  # a view may not fit a copy's strides
                call(*tree_map(copy, args), **tree_map(copy, kwargs))
            gc.collect(0)
            return self._in_use() - before
        finally:
            if was_on:
                gc.enable()

    def leaks(self, steps: int) -> tuple[Leak, ...]:
        """One for each operator, with the one that keeps most first."""
        found: dict[str, Leak] = {}
        for key, leak in self._kept.items():
            if leak.bytes_kept > 0:
                calls = -(-self._counts[key] // steps)
                so_far = found.get(leak.operator, dataclasses.replace(leak, bytes_kept=0, calls=0))
                found[leak.operator] = dataclasses.replace(
                    so_far,
                    bytes_kept=so_far.bytes_kept + leak.bytes_kept * calls,
                    calls=so_far.calls + calls,
                )
        return tuple(sorted(found.values(), key=lambda leak: -leak.bytes_kept))
