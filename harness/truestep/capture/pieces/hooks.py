"""The hooks on a call's node, which complete its piece and hand that to the judge."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from truestep.capture.pieces import nodes
from truestep.capture.pieces.context import FollowerContext
from truestep.capture.pieces.functions import FunctionCall, numbers_kept
from truestep.capture.pieces.nodes import Gradients
from truestep.capture.pieces.operators import OperatorCall
from truestep.capture.pieces.piece import Piece
from truestep.capture.pieces.turns import Kind
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.slots import is_plain


class _Hooks:
    """They hold no node and no result, since that would keep the graph from being freed."""

    def __init__(self, context: FollowerContext, kind: Kind, number: int) -> None:
        self._context, self._kind, self._number = context, kind, number
        self._names: list[str | None] = []
        self._places: dict[int, int] = {}

    def _match(self, node: Any, edges: Mapping[str, nodes.Held], results: Sequence[Tensor]) -> None:
        """Find the input that each of the node's gradients is for, and the result of each place."""
        named = {edge: name for name, (edge, _) in edges.items()}
        self._names = [named.get(edge) for edge in nodes.edges_from(node)]
        self._places = {t.output_nr: n for n, t in enumerate(results) if t.grad_fn is node}

    def _incoming(self, received: Gradients) -> dict[int, Tensor]:
        there = ((self._places.get(place), gradient) for place, gradient in enumerate(received))
        return {
            place: nodes.arrived(own)
            for place, own in there
            if place is not None and own is not None
        }


class OperatorHooks(_Hooks):
    def attach(
        self,
        node: Any,
        call: OperatorCall,
        edges: Mapping[str, nodes.Held],
        results: Sequence[Tensor],
    ) -> None:
        self._match(node, edges, results)
        self._call: OperatorCall | None = call
        node.register_hook(self._end)

    def _end(self, given: Gradients, received: Gradients) -> None:
        call, self._call = self._call, None
        with self._context.aside(), torch.no_grad():
            named = nodes.by_name(self._names, given)
            for piece in call.pieces(self._incoming(received), named) if call else ():
                self._context.host.judge.piece(piece)
            self._kind.judged(self._number)


class FunctionHooks(_Hooks):
    """Those of a call that is not judged only note which operators its backward pass calls."""

    def attach(
        self,
        node: Any,
        call: FunctionCall | None,
        edges: Mapping[str, nodes.Held],
        results: Sequence[Tensor],
    ) -> None:
        self._match(node, edges, results)
        self._call, self._kept = call, numbers_kept(node)
        self._outer: set[tuple[Any, ...]] | None = None
        self._handles: list[Any] = []
        node.register_prehook(self._begin)
        node.register_hook(self._end)

    def _begin(self, received: Gradients) -> None:
        context = self._context
        self._outer, context.thread.called = context.thread.called, set()
        if call := self._call:
            with context.aside(), unseen():
                # A kernel may write its own gradient over the one that it gets.
                incoming = self._incoming(received).items()
                call.piece.incoming = {n: g.clone() if is_plain(g) else g for n, g in incoming}
                for name, weight in call.inside.items():
                    hook = functools.partial(self._keep, call.piece, name)
                    self._handles.append(weight.register_hook(hook))

    def _keep(self, piece: Piece, name: str, gradient: Tensor) -> None:
        with self._context.aside(), unseen():
            piece.given[name] = gradient + piece.given.get(name, 0)

    def _end(self, given: Gradients, _: Gradients) -> None:
        context, kind, call, self._call = self._context, self._kind, self._call, None
        called, context.thread.called = context.thread.called or set(), self._outer
        kind.backwards[self._number] = frozenset(called), self._kept
        if call is None:
            return
        kind.shown.add(self._number)
        with context.aside(), torch.no_grad():
            for handle in self._handles:
                handle.remove()
            piece = call.piece
            piece.communicates |= any("c10d" in operator.namespace for operator, *_ in called)
            piece.given.update(nodes.by_name(self._names, given))
            for name in () if context.is_partial else filter(None, self._names):
                own = piece.inputs[name]
                piece.given.setdefault(name, own.new_zeros(()).expand_as(own))
            if piece.is_idle:
                kind.has_had_its_turn = False
            else:
                kind.judged(self._number)
                context.host.judge.piece(piece)
