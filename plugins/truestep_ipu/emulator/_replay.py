"""Runs a recorded graph under autograd, with or without recomputation."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import torch

from ._batching import map_leaves, tensors_in
from ._graph import Graph, Node, Slot
from ._random import seed_for


def _run(nodes: Sequence[Node], slots: dict[int, torch.Tensor], key: str) -> None:
    def look_up(slot: Slot) -> torch.Tensor:
        return slots[slot.index]

    for node in nodes:
        args = list(node.args)
        for position, arg in enumerate(args):
            if type(arg) is Slot:
                args[position] = slots[arg.index]
            elif type(arg) is list and arg and type(arg[0]) is not int:
                args[position] = map_leaves(look_up, arg, Slot)
        kwargs = node.kwargs and map_leaves(look_up, node.kwargs, Slot)
        if node.draw is not None:
            # Not every random operation takes a generator. The caller restores the host's state.
            torch.default_generator.manual_seed(seed_for(key, node.draw))
        if node.differentiable:
            result = node.kernel(*args, **kwargs)
        else:
            with torch.no_grad():
                result = node.kernel(*args, **kwargs)
        if type(result) is torch.Tensor:
            slots[node.outputs[0]] = result
        else:
            slots.update(zip(node.outputs, tensors_in(result)))


class _RecomputedSegment:
    """Keeps only a segment's inputs, and runs it again when backward needs its activations."""

    def __init__(self, nodes: list[Node], inputs: dict[int, torch.Tensor], key: str) -> None:
        self._nodes = nodes
        self._inputs = inputs
        self._key = key
        self._tickets = itertools.count()
        self._activations: list[torch.Tensor] = []

    def discard(self, activation: torch.Tensor) -> int:
        return next(self._tickets)

    def restore(self, ticket: int) -> torch.Tensor:
        if not self._activations:
            # Autograd saves the same tensors in the same order on the second run.
            keep = torch.autograd.graph.saved_tensors_hooks(
                self._keep, self._activations.__getitem__
            )
            with torch.enable_grad(), keep:
                _run(self._nodes, self._inputs, self._key)
            self._inputs.clear()
        return self._activations[ticket]

    def _keep(self, activation: torch.Tensor) -> int:
        self._activations.append(activation.detach())
        return len(self._activations) - 1


def _inputs_of(nodes: list[Node]) -> set[int]:
    made = {slot for node in nodes for slot in node.outputs if slot not in node.reads}
    return {slot for node in nodes for slot in node.reads} - made


class Replay:
    """The forward pass of one micro-batch."""

    def __init__(self, graph: Graph, recompute: bool) -> None:
        self._graph = graph
        self._weights = graph.weights
        sources = {*graph.inputs, *graph.constants, *self._weights.values()}
        self._changing = sources & graph.changed_in_place()
        runs = graph.segments() if recompute else []
        self._segments = [(nodes, _inputs_of(nodes)) for nodes in runs]

    def __call__(
        self, inputs: Sequence[torch.Tensor], weights: dict[str, torch.Tensor], key: str
    ) -> tuple[list[torch.Tensor], Any]:
        """Return the outputs and the loss, which is ``None`` for inference."""
        graph = self._graph
        slots = dict(zip(graph.inputs, inputs))
        slots.update((slot, weights[name]) for name, slot in self._weights.items())
        for slot, constant in graph.constants.items():
            slots[slot] = constant.clone() if slot in self._changing else constant
        if not self._segments:
            _run(graph.nodes, slots, key)
        for nodes, needed in self._segments:
            kept = {slot: self._for_recomputation(slot, slots[slot]) for slot in needed}
            segment = _RecomputedSegment(nodes, kept, key)
            with torch.autograd.graph.saved_tensors_hooks(segment.discard, segment.restore):
                _run(nodes, slots, key)
        loss = None if graph.loss is None else slots[graph.loss]
        return [slots[slot] for slot in graph.outputs], loss

    def _for_recomputation(self, slot: int, tensor: torch.Tensor) -> torch.Tensor:
        if slot in self._changing:
            # The second run changes this copy, so running statistics move only once.
            return tensor.clone()
        return tensor.detach().requires_grad_(tensor.requires_grad)
