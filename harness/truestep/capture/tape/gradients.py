"""Catching the real gradients at the few places where a replay cannot work them out."""

from __future__ import annotations

from typing import Any, Mapping, MutableMapping, Sequence, Tuple

import torch
from torch import Tensor

from truestep.capture.tape.slots import copy_of

Edge = Tuple[Any, int]
Store = MutableMapping[str, Tensor]


def edge_of(tensor: Tensor) -> Edge:
    return (tensor, 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _add(store: Store, name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        own = copy_of(gradient.to_dense() if gradient.is_sparse else gradient)
        store[name] = store[name] + own if name in store else own


def watch_seed(root: Tensor, store: Store, name: str) -> None:
    if root.requires_grad:

        def keep(gradient: Tensor) -> None:
            _add(store, name, gradient)
            handle.remove()  # a retained graph may be taken again

        handle = root.register_hook(keep)


def watch_node(
    outputs: Mapping[int, Tensor], inputs: Mapping[int, Edge], store: Store, prefix: str
) -> None:
    """Keep what goes into the backward of the call that made `outputs`, and what comes out."""
    places = {slot: t.output_nr for slot, t in outputs.items() if t.grad_fn is not None}
    if not places:
        return
    node: Any = outputs[next(iter(places))].grad_fn
    slots = {(id(owner), number): slot for slot, (owner, number) in inputs.items()}
    ends = [slots.get((id(getattr(fn, "variable", fn)), n)) for fn, n in node.next_functions]

    def keep(given: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
        for slot, place in places.items():
            _add(store, f"{prefix}/from/{slot}", received[place])
        for end, gradient in zip(ends, given):
            if end is not None:
                _add(store, f"{prefix}/to/{end}", gradient)

    node.register_hook(keep)


def watch_hooks(tensor: Tensor, store: Store, name: str) -> None:
    """If the tensor has hooks and they change its gradient, keep what they made of it, once."""
    hooks: Any = tensor._backward_hooks
    if not hooks:
        return
    theirs = dict(hooks)
    before: list[Any] = []

    def first(gradient: Tensor | None) -> None:
        before.append(None if gradient is None else gradient.clone())

    def last(gradient: Tensor | None) -> None:
        if gradient is not None and not torch.equal(before[-1], gradient):
            _add(store, name, gradient)
        for handle in handles:
            handle.remove()

    hooks.clear()  # they run in the order in which they were put in
    handles = [tensor.register_hook(first)]
    hooks.update(theirs)
    handles.append(tensor.register_hook(last))
