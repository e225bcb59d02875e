"""The follower of forward and backward passes, which hands each piece to a judge as it ends.

A piece is one node of autograd's graph. It is judged on the inputs and the incoming gradient that
it really had, inside the backward pass, and is then freed.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from truestep.capture.meshes import is_half_of_a_loss
from truestep.capture.pieces import nodes
from truestep.capture.pieces.context import FollowerContext, Host
from truestep.capture.pieces.flow import WITHOUT_GRADIENTS
from truestep.capture.pieces.functions import (
    FunctionCall,
    FunctionMark,
    Run,
    kind_of,
    name_of_function,
)
from truestep.capture.pieces.hooks import FunctionHooks, OperatorHooks
from truestep.capture.pieces.operators import OperatorCall
from truestep.capture.pieces.recomputes import Recomputes
from truestep.capture.pieces.repeats import Sampled
from truestep.capture.pieces.turns import Turns
from truestep.capture.tape.arguments import draws, is_inexact, tensors_in, written_by
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.own_backward import is_recompute
from truestep.capture.tape.slots import is_plain
from truestep.errors import Unsupported

_HANDING_OVER = ("dot", "vdot", "mul")


class Follower(FollowerContext):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.turns, self.recomputes = Turns(), Recomputes(self)
        self._saves_nothing: set[object] = set()

    # Operators.

    def operator(self, operator: Any, args: Any, kwargs: Any, run: Run) -> Any:
        thread = self.thread
        self.settle()
        if thread.called is not None:
            thread.called.add((operator, *(v for v in args if isinstance(v, float))))
            if not (torch.is_grad_enabled() or thread.functions):
                return run(operator, args, kwargs)
        given = tensors_in([args, list(kwargs.values())] if kwargs else args)
        after = None
        with self.aside():
            after = self._before(operator, args, kwargs, given)
        if thread.function:
            result = thread.function.operator(operator, args, kwargs, run)
        else:
            result = run(operator, args, kwargs)
        if after:
            with self.aside():
                after(tensors_in(result))
        return result

    def _before(
        self, operator: Any, args: Any, kwargs: Any, given: list[Tensor]
    ) -> Callable[[list[Tensor]], None] | None:
        thread, name = self.thread, operator.overloadpacket.__name__
        is_forward = torch.is_grad_enabled() or bool(thread.functions or thread.stretches)
        weights = self.weights_in(given, is_forward)
        if operator.is_view or name == "_unsafe_view":
            # A view shares its weights with its base, unless that is a weight itself.
            is_new = is_forward and weights
            return functools.partial(self.flow.made, weights=weights) if is_new else None
        if name.endswith("_like") or name.startswith("new_"):
            weights = 0
        is_foreign = operator.namespace != "aten" and "c10d" not in operator.namespace
        has_node = (
            (torch.is_grad_enabled() or is_foreign)
            and not (thread.functions or thread.is_unpacking)
            and any(tensor.requires_grad for tensor in given)
        )
        written = written_by(operator, args, kwargs)
        hook = self._node_of(operator, args, kwargs, given, written) if has_node else None
        is_random = bool(thread.stretches or thread.again) and draws(operator, args, kwargs)

        def after(results: list[Tensor]) -> None:
            self.flow.made(results or written, weights)
            self.repeats.made(name, given, results or written)
            if is_random and results:
                self.recomputes.landmark(
                    name, results[1] if name == "native_dropout" else results[0]
                )
            if hook and results:
                hook(results)

        return after

    def weights_in(self, given: Sequence[Tensor], is_forward: bool) -> int:
        own, others = 0, []
        for tensor in given:
            own |= (bit := self.flow.own(tensor))
            if not bit:  # a weight depends on nothing, though it may be the copy of another
                others.append(tensor)
                if is_forward and tensor.requires_grad and tensor.grad_fn is None:
                    self.repeats.note_leaf(tensor)
        weights = own | self.flow.behind(others)
        if not is_forward:
            return weights and weights | WITHOUT_GRADIENTS
        self.flow.with_gradients |= own
        self.recomputes.read |= own
        for stretch in (*self.thread.stretches, *self.thread.hooked):
            stretch.weights |= own
        return weights

    def _node_of(
        self, operator: Any, args: Any, kwargs: Any, given: list[Tensor], written: list[Tensor]
    ) -> Callable[[list[Tensor]], None]:
        """Prepare for the node that autograd is about to give this call."""
        if self.repeats.has_stand_ins and operator.overloadpacket.__name__ in _HANDING_OVER:
            for tensor, gradient in (given, given[::-1]) if len(given) == 2 else ():
                self.recomputes.hand_over(tensor, gradient)
        key = operator, *((t.dtype, t.shape[-1:], t.ndim, t.requires_grad) for t in given[:8])
        is_simple = not written or (len(written) == 1 and written[0]._base is None)
        call, edges = None, {}
        kind, number = self.turns.count(key, str(operator.overloadpacket))
        is_wanted = self.host.judges_operators or operator.namespace != "aten"
        is_wanted &= not is_half_of_a_loss(operator, given)
        if self.host.only_observes and any(hasattr(tensor, "placements") for tensor in given):
            is_wanted = False  # its tensors would have to be gathered
        if is_wanted and is_simple and self.turns.takes_operator(kind, number):
            try:
                call = OperatorCall(operator, args, kwargs, self.place(), self.host.memory)
                edges = {name: nodes.edge_of(t) for name, t in call.tensors.items()}
            except Unsupported as reason:
                self.host.judge.left_out(kind.name, reason)

        def ran(results: list[Tensor]) -> None:
            samples = []
            if operator not in self._saves_nothing and not self.thread.hooked:
                samples = self.repeats.samples((*given, *results), self.place())
            if call:
                call.ran(results)
            if call or samples or operator.namespace != "aten":
                self.thread.pending = functools.partial(hook, results, samples)

        def hook(results: list[Tensor], samples: list[Sampled]) -> None:
            if (node := next((t.grad_fn for t in results if t.grad_fn), None)) is None:
                return
            if operator.namespace != "aten":
                nodes.mark(node, True)
            if not self.recomputes.watch_saved(node, samples) and is_simple:
                self._saves_nothing.add(operator)
            if call:
                OperatorHooks(self, kind, number).attach(node, call, edges, results)

        return ran

    # Functions.

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Follow a call of `Function.apply`, which `run` carries out."""
        thread, tensors = self.thread, [arg for arg in args if isinstance(arg, Tensor)]
        self.settle()
        if thread.traced_function:  # dynamo makes a class of its own for each call
            kind.__name__ = kind.__qualname__ = thread.traced_function
            thread.traced_function = ""
        is_wrapped = any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors))
        if thread.functions or is_wrapped or nodes.is_torchs_plumbing(kind):
            return run()
        if is_recompute(kind, args):
            return self.recomputes.reentrant(tensors, run)
        has_node = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_forward = torch.is_grad_enabled() or bool(thread.stretches)
        after, weights = None, 0
        with self.aside():
            weights = self.weights_in(tensors, is_forward)
            if has_node and not thread.is_unpacking:
                after = self._function_node(kind, args, tensors)
        thread.functions += is_forward
        try:
            result = run()
        finally:
            thread.functions, thread.function = 0, None
        with self.aside():
            results = list(filter(is_inexact, tensors_in(result)))
            # A kernel outside torch fills its results unseen.
            self.flow.made(results, weights | self.flow.behind(results))
            self.repeats.made("", (), results)
            if results:
                with unseen():
                    self.recomputes.landmark(name_of_function(kind), results[0])
            if after:
                after(results)
        return result

    def _function_node(
        self, function: type, args: tuple[Any, ...], tensors: list[Tensor]
    ) -> Callable[[list[Tensor]], None]:
        place, call = self.place(), None
        key = kind_of(function, args), self._factors(tensors), place.line
        kind, number = self.turns.count(key, name_of_function(function))
        edges = {}
        if self.turns.takes_function(kind, number, sum(map(Tensor.numel, tensors))):
            try:
                self.thread.function = call = FunctionCall(function, args, place, self.host.memory)
                call.piece.must_wait = self.host.only_observes
                edges = {call.names[id(t)]: nodes.edge_of(t) for t in tensors if t.requires_grad}
            except Unsupported as reason:
                self.host.judge.left_out(kind.name, reason)

        def ran(results: list[Tensor]) -> None:
            if (node := next((t.grad_fn for t in results if t.grad_fn), None)) is None:
                return
            if call:
                call.ran(results)
            with unseen():
                nodes.mark(node, FunctionMark.of(function, args, results, call))
                if not self.thread.hooked:
                    samples = self.repeats.samples((*tensors, *results), place)
                    self.recomputes.watch_saved(node, samples)
            FunctionHooks(self, kind, number).attach(node, call, edges, results)

        return ran

    def _factors(self, tensors: Sequence[Tensor]) -> tuple[float, ...]:
        """The constants that a call gets as tensors, which set it apart as a number would."""
        lone = (t for t in tensors if t.numel() == 1 and t.is_floating_point() and is_plain(t))
        with unseen():
            return tuple(float(t) for t in lone if not (t.requires_grad or self.flow.behind([t])))

    # Passes.

    @contextlib.contextmanager
    def backward(
        self, roots: Sequence[Tensor], seeds: Sequence[Any], is_partial: bool
    ) -> Iterator[None]:
        """Follow any backward pass, one inside another too."""
        thread = self.thread
        self.settle()
        with self.aside():
            if thread.again:
                with unseen():
                    self.repeats.compare_results(thread.again, roots)
            for root, seed in zip(roots, seeds) if self.repeats.has_stand_ins else ():
                if isinstance(seed, Tensor):
                    self.recomputes.hand_over(root, seed)
            for node in nodes.nodes_below(roots):
                if (name := nodes.foreign_name(node)) and not nodes.mark_of(node):
                    self.host.judge.left_out(name, "its forward pass cannot be seen or called")
        outer = self.is_partial, thread.again
        self.is_partial, thread.again, self.recomputes.read = is_partial, None, 0
        try:
            yield
        finally:
            self.is_partial, thread.again = outer

    def end_pass(self) -> dict[str, int]:
        """Return, by name, how many calls still wait to be judged."""
        with unseen():
            self.host.judge.repeats(*self.repeats.take())
        return self.turns.end_pass()

    def begin_step(self) -> None:
        self.turns.begin_step()
        self.flow.clear()
        self.repeats.clear()
