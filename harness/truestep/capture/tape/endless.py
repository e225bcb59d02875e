"""The tape of a whole script, from which each backward pass takes what leads to its loss.

Nobody says where a script's forward pass begins, and one may serve two backward passes, as a
generator's does. So it goes on, and forgets what no live tensor needs.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, Sequence

from torch import Tensor, nn

from truestep.capture.tape.arguments import is_inexact, numbers_in
from truestep.capture.tape.format import Call
from truestep.capture.tape.own_backward import Listener
from truestep.capture.tape.recorder import Pass
from truestep.capture.tape.slots import NameOf, storage_of


class EndlessPass(Pass):
    def __init__(
        self, name_of: NameOf, listener: Listener, run: Callable[[Any, Any, Any], Any]
    ) -> None:
        super().__init__(name_of, listener)
        self._runner = run
        self._made: set[int] = set()
        self._differentiable: set[int] = set()
        self.fresh_elements = 0
        """How many elements have been computed since the last backward pass."""

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return self._runner(operator, args, kwargs)

    def _changed_unseen(self, tensor: Tensor) -> None:
        self.slots.changed_unseen(tensor, weights_too=True)

    def _is_wanted(
        self, operator: Any, given: list[Tensor], written: list[Tensor], no_grad: bool
    ) -> bool:
        """Whether to tape a call. What no weight goes into is data, kept only where it is used."""
        if no_grad:
            return super()._is_wanted(operator, given, written, no_grad)
        is_made = any(self.slots.find(tensor) in self._made for tensor in given)
        if not self._open and str(operator) == "aten.detach.default":
            return is_made
        if not (self._open or is_made or any(map(_is_trained, given))):
            return False
        for tensor in given:
            base = tensor._base
            if base is not None and self.slots.find(tensor) is None:
                is_filled = any(tensor is each for each in written)
                if is_filled or self.slots.find(base) in self._differentiable:
                    self._join(tensor, base)
        return True

    def _join(self, view: Tensor, base: Tensor) -> None:
        """Tape a view that was made off the tape, as of a buffer that is filled row by row."""
        offset = view.storage_offset() - base.storage_offset()
        args = [{"tensor": self.slots.input(base)}, list(view.shape), list(view.stride()), offset]
        call = Call("aten.as_strided.default", args, {}, (self.slots.output(view),))
        self._add(call, [base], [view])
        self._made.add(self.slots.input(base))
        self._differentiable.add(self.slots.input(base))

    def _add(self, call: Call, given: list[Tensor], changed: list[Tensor]) -> None:
        super()._add(call, given, changed)
        self._made.update(call.outputs)
        is_cut = call.no_grad or call.operator == "aten.detach.default"
        flows = (t.requires_grad or self.slots.find(t) in self._differentiable for t in given)
        if not is_cut and any(flows):
            self._differentiable.update(s for s, t in zip(call.outputs, changed) if is_inexact(t))
        read = set(map(storage_of, given))
        self.fresh_elements += sum(t.numel() for t in changed if storage_of(t) not in read)
        if "batch_norm" in call.operator:  # it moves its running statistics, and does not say so
            for tensor in given[1:]:
                if not _is_trained(tensor):
                    self._changed_unseen(tensor)

    def forget(self, spent: Sequence[Tensor]) -> None:
        """Drop what no live tensor needs after a backward pass.

        `spent` are the pass's roots, unless their graph is retained.
        """
        slots = self.slots
        self._differentiable.update(s for span in self.spans.values() for s in span.outputs)
        ended = self.needed([slot for slot in map(slots.find, spent) if slot is not None]).slots
        # A script keeps its losses, and sums of them, for its log.
        losses = {s for s in ended & self._made if slots.elements[slots.storages[s]] == 1}
        for call in self.calls:
            if not losses.isdisjoint(numbers_in(call.args)):
                losses.update(s for s in call.outputs if slots.elements[slots.storages[s]] == 1)
        alive = set(slots.alive(self._differentiable - losses))
        needed = self.needed(list(alive))
        self.calls = list(itertools.compress(self.calls, needed.calls))
        self._written = list(itertools.compress(self._written, needed.calls))
        self.spans = needed.spans
        self._made &= needed.slots
        self._differentiable &= needed.slots
        names = {name for name in slots.stored if needed.has(name) and not _is_gradient(name)}
        slots.keep_only(alive, needed.slots, names)
        self.fresh_elements = 0


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, nn.Parameter)


def _is_gradient(name: str) -> bool:
    return name.startswith(("seed/", "hooked/")) or "/from/" in name or "/to/" in name
