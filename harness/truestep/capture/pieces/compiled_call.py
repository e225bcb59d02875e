"""One call of a compiled graph, which is made again uncompiled once its backward pass ends."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from truestep.capture.pieces import nodes
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.nodes import Gradients
from truestep.capture.pieces.piece import (
    CHEAP_ELEMENTS,
    RESULT,
    Divergence,
    GraphCall,
    Piece,
)
from truestep.capture.pieces.setting import Conditions, arithmetic_of, random_state
from truestep.capture.pieces.uncompiled import DynamoGraph, OtherRounding
from truestep.capture.samples import outline
from truestep.capture.tape.arguments import is_inexact, tensors_in
from truestep.capture.tape.aside import unseen

Sketches = Mapping[str, Tensor]
Observing = Callable[[bool], ContextManager[None]]
"""Puts the host's dispatch mode on the stack for a while, or takes it off."""
_TWINS_ON_EVERY_RANK = 3
_CALLS_BETWEEN_SLOPES = 64


def sketched(results: Any) -> dict[str, Tensor]:
    leaves = enumerate(tree_flatten(results)[0])
    with unseen():
        floats = ((n, t) for n, t in leaves if isinstance(t, Tensor) and t.is_floating_point())
        return {f"{RESULT} {place}": outline(tensor) for place, tensor in floats}


def _add(sketches: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    with unseen():
        own = outline(gradient)
        sketches[name] = sketches[name] + own if name in sketches else own


class GraphMark:
    """What a compiled node tells of its graph. A loss may lie in there."""

    def __init__(self, graph: DynamoGraph) -> None:
        self._graph = graph
        self.listeners: list[Callable[[Sequence[Tensor]], None]] | None = None

    def show_uncompiled(self, listener: Callable[[Sequence[Tensor]], None]) -> bool:
        """Have `listener` get the uncompiled results, and return whether there will be any."""
        self._graph.holds_a_loss = True
        if self.listeners is not None:
            self.listeners.append(listener)
        return self.listeners is not None


class CompiledCall:
    """It joins `waiting` when its backward pass begins, and leaves when it has been compared."""

    def __init__(
        self,
        follower: Follower,
        observing: Observing,
        waiting: list[CompiledCall],
        graph: DynamoGraph,
        compiled: Callable[..., Any],
        args: Sequence[Any],
        mark: GraphMark,
    ) -> None:
        self._graph, self._compiled, self._mark = graph, compiled, mark
        self._follower, self._observing, self._waiting = follower, observing, waiting
        tensors = tensors_in(args)
        mark.listeners = []
        self._setting, self._arithmetic = Conditions(tensors), arithmetic_of(tensors)
        self._setting.written.update((t._cdata, (t, t.clone())) for t in graph.buffers())
        host, self._was_enabled = self._follower.host, torch.is_grad_enabled()
        self._names = {
            place: host.name_of(arg) or f"input {place}"
            for place, arg in enumerate([*args, *graph.weights()])
            if isinstance(arg, Tensor) and arg.requires_grad
        }
        self._edges = {
            name: nodes.edge_of([*args, *graph.weights()][place])
            for place, name in self._names.items()
        }
        with torch.no_grad():
            self._args = [_kept(arg, place in graph.written) for place, arg in enumerate(args)]
        self._scripts = [
            arg for arg, own in zip(args, self._args) if arg is own and isinstance(arg, Tensor)
        ]
        self._scripts += graph.weights()
        self._versions = _versions(self._scripts)
        self._seen: dict[str, Tensor] = {}
        self._incoming: dict[int, Tensor] = {}
        self._left = 0
        self._drawn, self._draws_alike = "", True
        """The random state that the compiled call left, where the compiler draws in its own way."""

    def ran(self, results: Sequence[Any], own: Sequence[Tensor], inner: Sequence[Any]) -> None:
        self._seen = sketched(results)
        if self._follower.host.only_observes:
            self._drawn = random_state()
        if not own:
            self.compare()
            return
        places = {nodes.edge_of(t)[0]: n for n, t in enumerate(results) if any(t is o for o in own)}
        names = {edge: name for name, (edge, _) in self._edges.items()}
        self._edges, inner = {}, [node for node in inner if not hasattr(node, "variable")]
        self._left = len(inner)
        for node in inner:
            ends = [(names.get(edge), places.get(edge)) for edge in nodes.edges_from(node)]
            node.register_hook(functools.partial(self._gave, ends))
            if starts := {n: place for (owner, n), place in places.items() if owner == id(node)}:
                node.register_prehook(functools.partial(self._got, starts))

    def _reach(self, place: int, gradient: Tensor) -> None:
        known = self._incoming.get(place)
        self._incoming[place] = gradient.clone() if known is None else known + gradient

    def _got(self, places: Mapping[int, int], received: Gradients) -> None:
        with self._follower.aside(), torch.no_grad():
            if self._left and self not in self._waiting:
                self._waiting.append(self)
            for number, place in places.items() if self._left else ():
                if (gradient := received[number]) is not None:
                    self._reach(place, gradient)

    def _gave(
        self, ends: Sequence[tuple[str | None, int | None]], given: Gradients, _: Any
    ) -> None:
        if not self._left:
            return
        with self._follower.aside(), torch.no_grad():
            for (name, place), gradient in zip(ends, given):
                if gradient is not None and name:
                    _add(self._seen, name, gradient)
                elif gradient is not None and place is not None:
                    self._reach(place, -gradient)  # this share comes from inside the graph
        self._left -= 1
        if not self._left:
            self.compare()

    def compare(self) -> None:
        follower, graph, self._left = self._follower, self._graph, 0
        graph.was_compared = True
        self._waiting[:] = [call for call in self._waiting if call is not self]
        with follower.aside():
            if self._versions == _versions(self._scripts):
                self._judge()
            elif self._incoming:
                follower.host.judge.left_out(
                    graph.name, "its inputs changed before it was compared"
                )
        self._args, self._scripts, self._incoming, self._mark.listeners = [], [], {}, None

    def _judge(self) -> None:
        follower, graph, looks = self._follower, self._graph, OtherRounding(kept=self._scripts)
        outer = follower.thread.is_paused, follower.thread.called
        try:
            follower.thread.is_paused, follower.thread.called = not self._incoming, None
            with self._observing(bool(self._incoming)):
                rights = self._uncompiled(looks, self._mark.listeners or ())
        except Exception as error:
            said = str(error).partition("\n")[0]
            why = f"its uncompiled form raises {type(error).__name__}: {said:.120}"
            follower.host.judge.left_out(graph.name, why)
            return
        finally:
            follower.thread.is_paused, follower.thread.called = outer
        if looks.draws and not self._draws_alike:
            return self._judge_by_calling()
        if follower.is_partial:
            rights = {name: own for name, own in rights.items() if name in self._seen}

        @functools.lru_cache(maxsize=None)
        def twin(number: int) -> Sketches:
            return self._uncompiled(OtherRounding(self._arithmetic.nudge, number))

        with follower.paused(), self._observing(False):
            # Ranks that talk must all run the same twins, whatever each of them needs.
            shared = list(map(twin, range(_TWINS_ON_EVERY_RANK * graph.communicates)))
            follower.host.judge.graph(
                GraphCall(
                    graph.name,
                    graph.place,
                    self._arithmetic,
                    graph.is_recompile,
                    self._seen,
                    rights,
                    (lambda number: shared[number % len(shared)]) if shared else twin,
                    looks.is_smooth,
                    self._first_to_differ,
                    self._opaque if looks.draws and not follower.host.only_observes else None,
                )
            )

    def _judge_by_calling(self) -> None:
        """That takes as long as ten steps, so only some of a graph's calls get it."""
        follower, graph = self._follower, self._graph
        graph.draws_apart += 1
        if graph.is_a_cuda_graph:  # whose replay would overwrite what the job still reads
            why = "it is a CUDA graph that draws its own numbers; leave it to `truestep watch`"
            follower.host.judge.left_out(graph.name, why)
        elif graph.draws_apart % _CALLS_BETWEEN_SLOPES == 1:
            with follower.paused(), self._observing(False):
                follower.host.judge.piece(self._opaque())

    def _inputs(self) -> list[Any]:
        return [
            _kept(arg, place in self._graph.written).detach().requires_grad_(place in self._names)
            if isinstance(arg, Tensor)
            else arg
            for place, arg in enumerate(self._args)
        ]

    def _uncompiled(
        self, mode: OtherRounding, listeners: Sequence[Callable[[Sequence[Tensor]], None]] = ()
    ) -> dict[str, Tensor]:
        with self._follower.paused(), torch.no_grad():
            args = self._inputs()
        leaves = {
            name: [*args, *self._graph.weights()][place] for place, name in self._names.items()
        }
        with mode, torch.set_grad_enabled(self._was_enabled):
            with self._setting.restored():
                results = self._graph.run(self._follower, args)
                with self._follower.paused():
                    self._draws_alike = not self._drawn or self._drawn == random_state()
            found = sketched(results)
            live = {n: g for n, g in self._incoming.items() if results[n].requires_grad}
            if not (live and leaves):
                return found
            for listener in listeners:
                listener([results[place] for place in live])

            def keep(name: str, gradient: Tensor | None) -> Tensor | None:
                """Sketch a gradient and let go of it, so that they are never all held at once."""
                if gradient is not None:
                    _add(found, name, gradient)
                if type(gradient) is not Tensor or gradient.is_sparse:
                    return None
                with unseen():
                    return gradient.new_zeros(()).expand_as(gradient)

            with contextlib.ExitStack() as hooks:
                for name, leaf in leaves.items():
                    hooks.enter_context(leaf.register_hook(functools.partial(keep, name)))
                roots = [results[place] for place in live]
                torch.autograd.grad(
                    roots, list(leaves.values()), list(live.values()), allow_unused=True
                )
        return found

    def _first_to_differ(self, limit: float) -> Divergence:
        def call(function: Callable[..., Any]) -> Any:
            with self._setting.restored(), torch.no_grad():
                return function(
                    *(arg.detach() if isinstance(arg, Tensor) else arg for arg in self._inputs())
                )

        is_dynamic = any(isinstance(arg, int) for arg in self._args)
        with contextlib.suppress(Exception):  # the finding stands without its place
            if not (self._graph.communicates or self._follower.host.only_observes):
                return self._graph.first_to_differ(call, limit, is_dynamic)
        return Divergence()

    def _opaque(self) -> Piece:
        """The call as a piece, with the gradients that it gives when it is made again."""

        def run(changed: Mapping[str, Tensor]) -> tuple[list[Any], list[Any]]:
            with torch.no_grad():
                args = self._inputs()
            for place, name in self._names.items():
                if name in changed:
                    args[place] = changed[name].requires_grad_()
            with self._setting.restored(), torch.enable_grad():
                return args, list(self._compiled(*args))

        def again(changed: Mapping[str, Tensor]) -> list[Tensor]:
            return [t.detach() if isinstance(t, Tensor) else t for t in run(changed)[1]]

        graph, (args, results) = self._graph, run({})
        inputs = {name: args[place] for place, name in self._names.items() if place < len(args)}
        piece = Piece(graph.name, graph.place, self._arithmetic, inputs, again)
        piece.incoming, piece.backward_line = dict(self._incoming), graph.place.line
        piece.results = {n: self._seen[f"{RESULT} {n}"] for n in piece.incoming}
        if piece.incoming:
            roots, seeds = [results[n] for n in piece.incoming], list(piece.incoming.values())
            given = torch.autograd.grad(roots, list(inputs.values()), seeds, allow_unused=True)
            piece.given = {n: g for n, g in zip(inputs, given) if g is not None and is_inexact(g)}
        return piece


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _kept(arg: Any, is_written: bool) -> Any:
    """A copy of what is small, too, since batch norm changes running means and does not say so."""
    is_small = isinstance(arg, Tensor) and arg.numel() <= CHEAP_ELEMENTS
    return (
        arg.detach().clone()
        if is_written or (is_small and not isinstance(arg, nn.Parameter))
        else arg
    )
