"""Autograd's nodes: finding them, marking them, and matching their gradients to a call's inputs."""

from __future__ import annotations

from typing import Any, Container, Iterable, Iterator, Mapping, Optional, Sequence, Tuple

from torch import Tensor

Edge = Tuple[int, int]
"""Where a gradient goes: the identity of a node or of a leaf, and the place among its inputs."""
Held = Tuple[Edge, object]
"""An edge, with the object that must be kept for as long as the edge is compared."""
Gradients = Sequence[Optional[Tensor]]
_MARK = "truestep"


def edge_of(tensor: Tensor) -> Held:
    owner = tensor if tensor.grad_fn is None else tensor.grad_fn
    return (id(owner), 0 if owner is tensor else tensor.output_nr), owner


def edges_from(node: Any) -> list[Edge]:
    """The edge along which each of a node's gradients goes."""
    return [(id(getattr(later, "variable", later)), place) for later, place in node.next_functions]


def arrived(tensor: Any) -> Tensor:
    """The result of a collective, which torch may have left under way; or else the tensor."""
    own: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return own


def by_name(names: Sequence[str | None], gradients: Gradients) -> dict[str, Tensor]:
    """A node's gradients by input. One that a call takes twice gets their sum."""
    found: dict[str, Tensor] = {}
    for name, gradient in zip(names, gradients):
        if name is not None and gradient is not None:
            gradient = arrived(gradient)
            found[name] = found[name] + gradient if name in found else gradient
    return found


def nodes_below(roots: Iterable[Tensor], ends: Container[Edge] = ()) -> Iterator[Any]:
    """Each node on the way from these tensors to the leaves, or as far as the edges `ends`."""
    waiting: list[Any] = list({root.grad_fn: None for root in roots if root.grad_fn is not None})
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for later, place in node.next_functions:
            is_end = ends and (id(getattr(later, "variable", later)), place) in ends
            if later is not None and later not in seen and not is_end:
                seen.add(later)
                waiting.append(later)


def mark(node: Any, what: object) -> None:
    node.metadata[_MARK] = what


def mark_of(node: Any) -> Any:
    metadata: Mapping[str, object] = node.metadata
    return metadata.get(_MARK)


def is_torchs_plumbing(kind: type) -> bool:
    """Whether a function is one with which torch runs hooks or moves tensors between ranks."""
    return kind.__module__.startswith(("torch.distributed.", "torch.nn."))


def foreign_name(node: Any) -> str:
    """The name of a node whose backward pass is no formula of torch's. Empty for any other."""
    if kind := getattr(node, "_forward_cls", None):
        return "" if is_torchs_plumbing(kind) else str(kind.__name__)
    if type(node).__name__ != "CppFunction":
        return ""
    name = str(node.name())
    return name if "CppNode" in name or "DifferentiableGraph" in name else ""
