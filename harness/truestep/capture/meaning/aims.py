"""The targets of a loss, read from the gradients that its real backward pass gives.

The gradient of a log-softmax peaks at the target, whether `nll_loss`, `gather` or a one-hot product
comes after it. Further down, the rows that get a gradient show which positions predicted them.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch import Tensor

from truestep.capture.pieces.nodes import Gradients
from truestep.capture.tape.slots import is_plain

Aside = Callable[[], ContextManager[None]]
"""Hides what is computed inside it, and keeps errors from the script."""
NO_TARGET = -1
RESHAPING = {
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "T", "Permute"),
    *("ToCopy", "Clone", "Alias"),
}
SELECTING = {"Slice", "Select", "Index", "IndexSelect", "Split", "SplitWithSizes", "Unbind"}
_WITHIN_A_ROW = {
    *("Mm", "Addmm", "Linear", "Add", "Mul", "Div", "Tanh", "Gelu", "Relu", "Silu", "MaskedFill"),
    *("Softmax", "LogSoftmax", "NativeLayerNorm", "NativeDropout", "_DDPSink", "Gather"),
}
_LONGEST_HEAD = 24


def kind_of_node(node: Any) -> str:
    return str(type(node).__name__).rpartition("Backward")[0]


def number_of(node: Any) -> int:
    """A node's place in the forward pass, which torch 2.0 does not tell."""
    return int(node._sequence_nr()) if hasattr(node, "_sequence_nr") else -1


def dim_of(node: Any) -> int:
    return int(node._saved_dim - (2**64 if node._saved_dim >= 2**63 else 0))


@dataclass(frozen=True)
class Aim:
    """The targets of one term of a loss."""

    line: str
    targets: Tensor
    """Flat, on the CPU, with `NO_TARGET` where the loss gives no weight."""
    is_placed: bool
    """Whether `targets` has an entry for each position that the model computed, in its order."""

    def over(self, tokens: Tensor) -> Tensor | None:
        """The target of the prediction at each of these tokens, if there is one for each."""
        fits = self.is_placed and tokens.numel() == len(self.targets)
        return self.targets.view(tokens.shape) if fits else None


class Aims:
    """The targets of one loss. Watch its nodes before the backward pass, and call `found` after."""

    def __init__(self, aside: Aside, line_of: Callable[[Any], str]) -> None:
        self._aside, self._line_of = aside, line_of
        self._handles: list[Any] = []
        self._targets: dict[Any, Tensor] = {}
        self._selections: dict[Any, list[Any]] = {}
        """For each term's node, the nodes below it that may take only some of the positions."""
        self._live: dict[Any, Tensor | None] = {}
        """For each of those, which rows of its input get a gradient. None if it takes them all."""

    def watch_softmax(self, node: Any) -> None:
        self.watch(node, functools.partial(_peaks, dim_of(node)))

    def watch(self, node: Any, read: Callable[[Tensor], Tensor | None], result: int = 0) -> None:
        """Have `read` find the targets, from the gradient of this result of the node."""

        def hook(gradients: Gradients) -> None:
            with self._aside():
                own = gradients[result]
                if own is not None and is_plain(own) and (targets := read(own)) is not None:
                    self._targets[node] = targets.flatten().cpu()

        if node in self._selections:
            return
        self._handles.append(node.register_prehook(hook))
        self._selections[node] = [n for n in _head_below(node) if kind_of_node(n) in SELECTING]
        for own in self._selections[node]:
            if own not in self._live:
                self._live[own] = None
                self._handles.append(own.register_hook(functools.partial(self._note_rows, own)))

    def _note_rows(self, node: Any, given: Gradients, received: Gradients) -> None:
        with self._aside():
            whole, parts = given[0], [own for own in received if own is not None]
            if whole is None or not (is_plain(whole) and whole.ndim > 1):
                return
            if len(received) > 1 or (parts and parts[0].shape[:-1] != whole.shape[:-1]):
                self._live[node] = whole.any(-1).flatten().cpu()

    def found(self) -> list[Aim]:
        for handle in self._handles:
            handle.remove()
        chunks: dict[object, list[Any]] = {}
        nodes = list(self._targets)[::-1]  # the order that stands if they have no numbers
        for node in sorted(nodes, key=number_of):
            cuts = [own for own in self._selections[node] if self._live[own] is not None]
            source = cuts[-1].next_functions[0] if cuts else node
            chunks.setdefault((self._line_of(node), source), []).append((node, cuts[-1:]))
        return [aim for each in chunks.values() for aim in self._placed(each)]

    def _placed(self, chunks: Sequence[tuple[Any, list[Any]]]) -> Iterator[Aim]:
        """Put the targets of a term's chunks at the positions that they were cut from."""
        line = self._line_of(chunks[0][0])
        by_cut: dict[Any, list[Tensor]] = {}
        for node, cuts in chunks:
            by_cut.setdefault(cuts[0] if cuts else None, []).append(self._targets[node])
        whole = None
        for cut, parts in by_cut.items():
            targets, live = torch.cat(parts), self._live.get(cut)
            counted = targets[targets != NO_TARGET]
            if live is None or int(live.sum()) != len(counted):
                yield Aim(line, targets, is_placed=live is None)
                continue
            if whole is not None and bool((whole[live] != NO_TARGET).any()):  # another term
                yield Aim(line, whole, is_placed=True)
                whole = None
            whole = torch.full(live.shape, NO_TARGET) if whole is None else whole
            whole[live] = counted
        if whole is not None:
            yield Aim(line, whole, is_placed=True)


def _head_below(node: Any) -> Iterator[Any]:
    """The nodes from a term down to the model's last block, none of which mixes positions."""
    for _ in range(_LONGEST_HEAD):
        inner = [n for n, _ in node.next_functions if n is not None and not _is_a_weight(n)]
        if not inner or (len(inner) > 1 and kind_of_node(node) == "Add"):
            return
        if kind_of_node(node := inner[0]) not in RESHAPING | SELECTING | _WITHIN_A_ROW:
            return
        yield node


def _is_a_weight(node: Any) -> bool:
    while kind_of_node(node) in RESHAPING and node.next_functions[0][0] is not None:
        node = node.next_functions[0][0]
    return hasattr(node, "variable")


def _peaks(dim: int, gradient: Tensor) -> Tensor | None:
    """The class that has most of each position's weight. None if the targets are soft."""
    if not gradient.numel():
        return torch.zeros(0, dtype=torch.long)
    weights = gradient.sum(dim, dtype=torch.float32)
    peaks, targets = gradient.min(dim)
    if bool((weights > 0).any()):  # a negative reward
        highs, places = gradient.max(dim)
        peaks, targets = peaks.where(weights <= 0, highs), targets.where(weights <= 0, places)
    is_hard = (peaks.abs() >= 0.6 * weights.abs()) & (peaks.abs() <= 1.05 * weights.abs())
    return targets.masked_fill(weights == 0, NO_TARGET) if bool(is_hard.all()) else None


def where_weighted(targets: Tensor, gradient: Tensor) -> Tensor | None:
    """The targets of a fused loss, whose gradient is one number or has one for each target."""
    if not bool(gradient.isfinite().all()):
        return None
    own = targets.flatten().long()
    return own.masked_fill((own < 0) | (gradient.flatten() == 0).to(own.device), NO_TARGET)
