"""Following what a backward pass takes from its forward pass: saved tensors, and recomputes."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from truestep.capture.pieces import nodes
from truestep.capture.pieces.context import FollowerContext
from truestep.capture.pieces.nodes import Gradients
from truestep.capture.pieces.repeats import Sampled, Stretch
from truestep.capture.pieces.setting import arithmetic_of
from truestep.capture.tape.arguments import is_inexact, tensors_in
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.slots import is_plain


class Recomputes:
    def __init__(self, context: FollowerContext) -> None:
        self._context, self._thread, self._repeats = context, context.thread, context.repeats
        self.read = 0
        """The weights that have been read since a backward pass last began."""

    def watch_saved(self, node: Any, samples: Sequence[Sampled]) -> bool:
        def compare(_: Gradients) -> None:
            with self._context.aside(), unseen():
                self._repeats.compare_saved(torch._C._current_autograd_node(), samples)

        if (saves := self._repeats.saves(node)) and samples:
            node.register_prehook(compare)
        return saves

    def landmark(self, name: str, tensor: Tensor) -> None:
        thread = self._thread
        stretch = thread.again or next(iter(thread.stretches), None)
        if stretch and not thread.is_unpacking:
            self._repeats.landmark(stretch, bool(thread.again), name, tensor, self._context.place())

    def reentrant(self, tensors: list[Tensor], run: Callable[[], Any]) -> Any:
        """Follow the first run of a reentrant recompute. Its second is a pass like any other."""
        thread, is_trained = self._thread, torch.is_grad_enabled()
        if not is_trained:
            return run()
        thread.stretches.append(stretch := Stretch("recomputed", arithmetic_of(tensors)))
        try:
            result = run()
        finally:
            thread.stretches.pop()
        with self._context.aside(), unseen():
            results = tensors_in(result)
            stretch.results = self._repeats.samples(
                filter(is_inexact, results), self._context.place()
            )
            if (node := next((t.grad_fn for t in results if t.grad_fn), None)) is None:
                self._context.flow.cut_off |= stretch.weights
                return result
            nodes.mark(node, True)
            outer: list[Stretch | None] = []

            def begin(_: Gradients) -> None:
                outer.append(thread.again)
                thread.again = stretch
                stretch.counts.clear()

            node.register_prehook(begin)
            node.register_hook(lambda *_: setattr(thread, "again", outer.pop()))
        return result

    def push_hooks(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Any:
        """Hooks for saved tensors that do as these, and compare what goes in and comes out."""
        thread = self._thread
        is_recompute = "checkpoint" in getattr(pack, "__qualname__", "").lower()
        thread.hooked.append(stretch := Stretch("recomputed" if is_recompute else "packed"))
        is_idle = thread.is_paused or thread.is_unpacking or self._context.is_resting
        if is_idle or isinstance(pack, torch.nn.Module):
            return pack, unpack  # a compiler looks for hooks that are graphs

        @functools.wraps(pack)
        def packing(tensor: Tensor) -> tuple[Any, Sampled | None]:
            # In compiled code nothing tells a kernel's bookkeeping from the operands of products.
            is_unseen = thread.is_paused or not torch._C._len_torch_dispatch_stack()
            if is_unseen and not (tensor.ndim in (2, 4) and tensor.is_floating_point()):
                return pack(tensor), None
            first = None
            with self._context.aside():
                own = arithmetic_of([tensor])
                if not stretch.arithmetic or own.epsilon > stretch.arithmetic.epsilon:
                    stretch.arithmetic = own
                with unseen():
                    first = self._repeats.sample(tensor, self._context.place())
            return pack(tensor), first

        @functools.wraps(unpack)
        def unpacking(packed: tuple[Any, Sampled | None]) -> Tensor:
            outer = thread.is_unpacking, thread.called
            thread.is_unpacking, thread.called = True, None
            try:
                tensor = unpack(packed[0])
            finally:
                thread.is_unpacking, thread.called = outer
            if packed[1]:
                with self._context.aside(), unseen():
                    self._repeats.compare(stretch.way, packed[1], tensor, stretch)
            return tensor

        return packing, unpacking

    def pop_hooks(self) -> None:
        del self._thread.hooked[-1:]

    def hand_over(self, tensor: Tensor, gradient: Tensor) -> None:
        weights = self._context.flow.behind([tensor]) & self.read
        is_pair = tensor.requires_grad and not gradient.requires_grad
        if weights and is_pair and tensor.numel() == gradient.numel() and is_plain(tensor):
            with unseen():
                self._repeats.compare_handed(tensor, gradient, weights, self._context.place())
