"""The operator calls of a look: one of each operator, which is made twice."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Hashable

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map

from truestep.capture.tape.arguments import tensors_in, written_by
from truestep.capture.tape.calls import CallLog
from truestep.capture.tape.samples import FIRST, SAME, SECOND
from truestep.capture.tape.slots import is_plain

_SMALL = 1 << 16
"""Inputs of up to so many elements are copied, since batch norm writes some and does not say so."""
_MOST_WRITTEN = 1 << 22
_MOST_SHAPES = 256


class CallTurns:
    """Gives each operator one call in a look, and each of its shapes a turn over several looks."""

    def __init__(self) -> None:
        self._done: dict[object, set[Hashable]] = {}
        self._taken: set[object] = set()
        self._is_round_over: dict[object, bool] = {}

    def takes(self, operator: Any, args: Any) -> bool:
        if operator in self._taken and not self._is_round_over[operator]:
            return False
        shapes = tuple((own.dtype, own.shape) for own in args[:3] if isinstance(own, Tensor))
        done = self._done.setdefault(operator, set())
        if shapes in done:
            self._is_round_over.setdefault(operator, True)
            return False
        self._is_round_over[operator] = operator not in self._taken
        if operator in self._taken:
            return False
        self._taken.add(operator)
        done.add(shapes)
        return True

    def begin_look(self) -> None:
        for operator, is_over in self._is_round_over.items():
            if is_over or len(self._done[operator]) > _MOST_SHAPES:
                self._done[operator].clear()
        self._taken, self._is_round_over = set(), {}


class LookLog(CallLog):
    """A log that tells a kernel which is always wrong from a device which is wrong now and then."""

    def __init__(self, budget: int, where: Callable[[], str]) -> None:
        super().__init__(budget, where)
        self.turns = CallTurns()

    def in_its_turn(self, operator: Any, args: Any, kwargs: Any, keeps_all: bool) -> Any:
        """Make a call. With `keeps_all`, it is logged though it is not its operator's turn."""
        if operator.is_view or not self.turns.takes(operator, args):
            return self.call(operator, args, kwargs) if keeps_all else operator(*args, **kwargs)
        copies, seen = _copies(operator, args, kwargs), self._seen
        if keeps_all:
            result = self.call(operator, args, kwargs)
        else:  # quantisation is judged on a chain of calls, and this is only one
            result = self._call(operator, args, kwargs, False, None)
        if copies and self._seen == seen + 1 and self._seen in self._calls:
            with contextlib.suppress(RuntimeError):  # such as a lack of memory
                self._repeat(operator, *copies)
        return result

    def refused(self, operator: Any, args: Any, error: Exception) -> None:
        """A job may run out of memory on purpose, to find its batch size."""

    def _repeat(self, operator: Any, args: Any, kwargs: Any) -> None:
        number = self._seen
        self._call(operator, args, kwargs, False, None)
        first, second = self._calls.get(number), self._calls.get(number + 1)
        if not (first and second):
            return
        if first.contents() == second.contents():
            self._calls[number] = dataclasses.replace(first, again=SAME)
            self.forget_last()
        else:
            self._calls[number] = dataclasses.replace(first, again=FIRST)
            self._calls[number + 1] = dataclasses.replace(second, again=SECOND)


def _copies(operator: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Arguments for a second call that changes nothing of the job's, if those are cheap."""
    given = tensors_in([args, list(kwargs.values())])
    written = written_by(operator, args, kwargs)
    is_safe = operator.namespace == "aten" and "rnn" not in operator.__name__
    if not (is_safe and all(map(is_plain, given))):
        return None
    if sum(map(Tensor.numel, written)) > _MOST_WRITTEN:
        return None
    changing = set(map(id, written))
    with contextlib.suppress(RuntimeError), no_dispatch(), torch._C.DisableTorchFunction():
        own = {
            id(tensor): tensor.detach().clone()
            for tensor in given
            if id(tensor) in changing or (tensor.numel() <= _SMALL and tensor.ndim == 1)
        }
        copied: tuple[Any, Any] = tree_map(lambda value: own.get(id(value), value), (args, kwargs))
        return copied
    return None
