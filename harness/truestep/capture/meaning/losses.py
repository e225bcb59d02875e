"""The graph of a loss as far down as the model: its targets, and what is odd about its form."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from truestep.capture.meaning.aims import (
    RESHAPING,
    SELECTING,
    Aims,
    Aside,
    kind_of_node,
    number_of,
    where_weighted,
)
from truestep.capture.meaning.operands import Operands
from truestep.capture.pieces.compiled_call import GraphMark
from truestep.capture.pieces.functions import FunctionMark
from truestep.capture.pieces.nodes import Gradients, is_torchs_plumbing, mark_of
from truestep.capture.tape.slots import is_plain
from truestep.protocol.targets import Oddity

_EVEN = RESHAPING | {
    *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Sum", "Mean", "Pow", "Abs", "Minimum", "Stack"),
    *("MseLoss", "SmoothL1Loss", "HuberLoss", "_DDPSink"),
}
"""Below only these, no pair of rows is treated otherwise than any other pair."""
_SQUASHING = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Logsumexp"), "softmax"),
    **dict.fromkeys(("Sigmoid", "LogSigmoid", "BinaryCrossEntropyWithLogits"), "sigmoid"),
}
_OF_A_LOSS = {
    *(*_EVEN, *SELECTING, *_SQUASHING, "NllLoss", "NllLoss2D", "BinaryCrossEntropy", "Nansum"),
    *("Gather", "MaskedFill", "MaskedSelect", "MaskedScatter", "IndexPut", "Where", "Expand"),
    *("Cat", "Dot", "Exp", "Log", "Clamp", "ClampMin", "Maximum", "Softplus", "CopySlices"),
}
_DEEPEST, _MOST_NODES = 48, 4096


class LossForm:
    """One loss. Call `follow` before its backward pass."""

    def __init__(
        self,
        aside: Aside,
        line_of: Callable[[Any], str],
        fused_targets: Callable[[FunctionMark, int], Tensor | None],
        operands: Mapping[int, Operands],
    ) -> None:
        self._aside, self._line_of = aside, line_of
        self._fused_targets, self._operands = fused_targets, operands
        self._seen: set[Any] = set()
        self._handles: list[Any] = []
        self.aims = Aims(aside, line_of)
        self.oddities: dict[Oddity, None] = {}
        self.ignores_labels = self.multiplies_by_zero = False
        """Whether a gradient comes to an end in `nll_loss`, and whether one does in a product."""

    def follow(self, roots: Sequence[Tensor], weighted: float = 0.0) -> None:
        """`weighted` is the size of the largest mask or weight on the way from the loss."""
        with self._aside():
            waiting = [
                (t.grad_fn, t.output_nr, 0, weighted) for t in roots if t.grad_fn is not None
            ]
            while waiting and len(self._seen) < _MOST_NODES:
                node, result, depth, weighted = waiting.pop(0)
                if (node, result) in self._seen:
                    continue
                self._seen.add((node, result))
                weighted = self._look_at(node, result, weighted)
                is_plumbing = is_torchs_plumbing(getattr(node, "_forward_cls", object))
                if depth < _DEEPEST and (kind_of_node(node) in _OF_A_LOSS or is_plumbing):
                    below = ((own, at) for own, at in node.next_functions if own is not None)
                    waiting += [(*edge, depth + 1, weighted) for edge in below]

    def _look_at(self, node: Any, result: int, weighted: float) -> float:
        kind, mark = kind_of_node(node), mark_of(node)
        if kind == "LogSoftmax" and mark is None:
            self.aims.watch_softmax(node)
        elif isinstance(mark, GraphMark) and mark.listeners is not None:
            mark.listeners.append(functools.partial(self.follow, weighted=weighted))
        elif isinstance(mark, FunctionMark) and result in mark.results:
            targets = self._fused_targets(mark, result)
            if targets is not None:
                self.aims.watch(node, functools.partial(where_weighted, targets), result)
        if kind in _SQUASHING and (first := _squashed_by(node)):
            self.oddities[Oddity(self._line_of(node), squashes=(first, _SQUASHING[kind]))] = None
        if kind in ("Mul", "NllLoss", "NllLoss2D"):
            self._handles.append(node.register_hook(functools.partial(self._note_end, kind)))
        operands = self._operands.get(number_of(node)) if kind in _EVEN else None
        if operands and operands.crossed and weighted < operands.size:
            self.oddities[Oddity(self._line_of(node), shapes=operands.crossed)] = None
            return math.inf  # the first is enough
        if kind == "Mul" and operands:
            return max(weighted, operands.smaller)
        return weighted if kind in _EVEN else math.inf

    def _note_end(self, kind: str, given: Gradients, received: Gradients) -> None:
        with self._aside():
            got, gave = received[0], [own for own in given if own is not None]
            if got is None or not gave or not all(map(is_plain, [got, *gave])):
                return
            if not any(own.any() for own in gave) and got.any():
                self.multiplies_by_zero |= kind == "Mul"
                self.ignores_labels |= kind != "Mul"

    def end(self) -> None:
        for handle in self._handles:
            handle.remove()


def _squashed_by(node: Any) -> str:
    """The function that has already made probabilities of this node's input, if any has."""
    below = node.next_functions[0][0]
    while kind_of_node(below) in RESHAPING | SELECTING | {"_DDPSink"}:
        if len(below.next_functions) != 1:
            return ""
        below = below.next_functions[0][0]
    return _SQUASHING[kind] if (kind := kind_of_node(below)) in ("Softmax", "Sigmoid") else ""
