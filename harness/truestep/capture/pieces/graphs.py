"""Following the calls of compiled graphs, and choosing those to compare."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from truestep.capture.pieces import nodes
from truestep.capture.pieces.compiled_call import (
    CompiledCall,
    GraphMark,
    Observing,
    Sketches,
    sketched,
)
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.nodes import Gradients
from truestep.capture.pieces.piece import (
    GraphCall,
)
from truestep.capture.pieces.setting import Conditions, arithmetic_of
from truestep.capture.pieces.uncompiled import DynamoGraph, OtherRounding
from truestep.capture.tape.arguments import tensors_in


class Graphs:
    def __init__(self, follower: Follower, observing: Observing) -> None:
        self.follower, self.observing = follower, observing
        self.waiting: list[CompiledCall] = []
        """The calls whose backward pass has begun."""
        self._turned: list[DynamoGraph] = []
        self.have_held_a_loss = False

    def begin_step(self) -> None:
        while self._turned:
            graph = self._turned.pop()
            graph.has_had_its_turn = graph.was_compared = False

    def end_pass(self) -> None:
        while self.waiting:
            self.waiting[-1].compare()
        self.have_held_a_loss |= any(graph.holds_a_loss for graph in self._turned)
        for graph in self._turned:  # no gradient may ever reach the call that was chosen
            graph.has_had_its_turn = graph.was_compared

    def _takes(self, graph: DynamoGraph, tensors: Sequence[Tensor]) -> bool:
        """One call of a graph in each step is compared, and each that has a loss inside."""
        shapes = tuple(tensor.shape for tensor in tensors)
        is_shared = graph.communicates or any(hasattr(t, "placements") for t in tensors)
        is_new = shapes not in graph.shapes and not is_shared and len(graph.shapes) < 8
        is_an_update = graph.written and not torch.is_grad_enabled()  # which `update` judges
        if (host := self.follower.host).only_observes:
            is_needed = torch.is_grad_enabled()
            if is_needed and (is_shared or graph.takes_gradients):
                why = "has a collective" if is_shared else "takes gradients by itself"
                host.judge.left_out(graph.name, f"it {why}, which only `truestep watch` can repeat")
            if is_shared or not is_needed:
                return False
        if (
            graph.takes_gradients
            or is_an_update
            or (graph.has_had_its_turn and not (is_new or graph.holds_a_loss))
        ):
            return False
        graph.has_had_its_turn, graph.communicates = True, is_shared
        graph.shapes.update([shapes] * is_new)
        self._turned.append(graph)
        return True

    def call(self, graph: DynamoGraph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        follower, tensors = self.follower, tensors_in(args)
        call, mark, weights = None, GraphMark(graph), 0
        follower.settle()
        with follower.aside():
            weights = follower.weights_in([*tensors, *graph.weights()], torch.is_grad_enabled())
            edges = [nodes.edge_of(tensor) for tensor in tensors if tensor.requires_grad]
            if not follower.thread.is_unpacking and self._takes(graph, tensors):
                call = CompiledCall(
                    follower, self.observing, self.waiting, graph, compiled, args, mark
                )
        with follower.paused():
            results = compiled(*args)
        with follower.aside():
            made = tensors_in(list(results))
            follower.flow.made(made, weights)
            follower.repeats.made("", (), made)
            own = [t for t in made if t.grad_fn and all(t is not given for given in tensors)]
            inner = list(nodes.nodes_below(own, {edge for edge, _ in edges}))
            for node in filter(nodes.foreign_name, inner):
                nodes.mark(node, mark)
                self._hide(node)
            if call:
                call.ran(results, own, inner)
        return results

    def _hide(self, node: Any) -> None:
        """Keep the mode out of a compiled backward pass, which may be compiled only as it runs."""
        stack = contextlib.ExitStack()

        def begin(_: Gradients) -> None:
            stack.enter_context(self.observing(False))
            stack.enter_context(self.follower.paused())

        node.register_prehook(begin)
        node.register_hook(lambda *_: stack.close())

    def in_place_of(
        self, graph: DynamoGraph, plain: Callable[[], Any], results: Any, before: Conditions
    ) -> Any:
        """Compare a compiled function that takes gradients by itself with that function's own code.

        Return the latter's results, since only there can its backward pass be followed.
        """
        compiled, looks = sketched(results), OtherRounding()
        with before.restored(), self.observing(True), looks:
            rights = plain()
        arithmetic = arithmetic_of(t for t in tree_flatten(rights)[0] if isinstance(t, Tensor))

        def twin(number: int) -> Sketches:
            with before.restored(), OtherRounding(arithmetic.nudge, number):
                return sketched(plain())

        with self.follower.aside():
            how = graph.name, graph.place, arithmetic, graph.is_recompile
            call = GraphCall(*how, compiled, sketched(rights), twin, looks.is_smooth)
            self.follower.host.judge.graph(call)
        return rights
