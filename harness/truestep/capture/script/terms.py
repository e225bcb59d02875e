"""The terms of a loss, found in its graph, and what the real backward pass weighs each by."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Callable, ContextManager, Sequence

import torch
from torch import Tensor

from truestep.capture.meaning.aims import dim_of, kind_of_node
from truestep.capture.meshes import for_all_rows, is_loss_parallel, label_weights
from truestep.capture.pieces.compiled_call import GraphMark
from truestep.capture.pieces.functions import FunctionMark
from truestep.capture.pieces.nodes import mark_of
from truestep.capture.samples import local
from truestep.capture.script.fused_losses import FusedLosses, token_weights
from truestep.capture.script.journal import Journal
from truestep.protocol.observed import PlainSum, Term

_LINEAR = {
    *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Sum", "Mean", "NllLoss", "NllLoss2D", "Nansum"),
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "T", "Permute"),
    *("Gather", "Index", "MaskedFill", "MaskedSelect", "Where", "Slice", "Select", "Diagonal"),
    *("ToCopy", "Clone", "Alias", "Expand", "Stack", "Cat", "Unbind", "Split", "Dot"),
    *("_DDPSink", "PreBackwardFunctionForModule", "PostBackwardFunctionModule"),
    *("_ToTorchTensor", "_FromTorchTensor", "Redistribute"),
}
_REDUCING = {
    *("NllLoss", "NllLoss2D", "MseLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"),
    *("SmoothL1Loss", "HuberLoss", "SoftMarginLoss", "MultiMarginLoss", "MultilabelMarginLoss"),
}
_OF_A_SOFTMAX = {"NllLoss", "NllLoss2D"}
_MASKING = ("Mul", "MaskedFill", "Where")
_MEAN = 1
_DEEPEST, _MOST_NODES = 10, 4096
"""Limits on the walk below a reduction. Further down, a chain of sums is the model's own."""


def _as_a_mean(term: Term, counts: Sequence[float]) -> Term | None:
    """The term as a mean, if it is a sum divided by one of its own counts before anything else."""
    near = max(1e-3, 2 * term.epsilon)
    for count in counts if term.divisors else ():
        if count > 1 and math.isclose(term.divisors[-1], count, rel_tol=near):
            return dataclasses.replace(term, total=term.total * count, positions=round(count))
    return None


class Terms:
    """The terms of one loss. Call `follow` before the backward pass, and `found` after it."""

    def __init__(
        self,
        journal: Journal,
        line_of: Callable[[Any], str],
        fused: FusedLosses,
        paused: Callable[[], ContextManager[None]],
    ) -> None:
        self._journal, self._line_of, self._fused, self._paused = journal, line_of, fused, paused
        self._handles: list[Any] = []
        self._ratios: dict[tuple[Any, int], float] = {}
        self._measured: dict[Any, dict[str, Any]] = {}
        self._chains: dict[Any, tuple[tuple[Any, int], ...]] = {}
        self._counts: dict[Any, list[float]] = {}
        """For each plain sum, its elements, its rows, and those elements that a mask keeps."""
        self._outer: set[Any] = set()
        self._seen: set[Any] = set()
        self._by_labels: dict[Any, Tensor] = {}
        self.function = ""
        """An `autograd.Function` whose result goes straight into the loss."""
        self.hides_a_term = self.has_met_a_function = False

    def follow(self, roots: Sequence[Tensor], chain: Any = (), depth: int = 0) -> None:
        """Find the terms below these roots, which lie behind `chain` if they are a graph's."""
        # Not unseen, since a fused loss may have to be called.
        with self._paused(), torch.no_grad():
            try:
                self._walk(
                    [(t.grad_fn, t.output_nr, chain, None, depth) for t in roots if t.grad_fn]
                )
            except Exception as error:
                self._journal.broke(["loss"], error)

    def _walk(self, waiting: list[Any]) -> None:
        while waiting and len(self._seen) < _MOST_NODES:
            node, result, chain, mean, depth = waiting.pop()
            if (node, mean) in self._seen:
                continue
            self._seen.add((node, mean))
            kind = kind_of_node(node)
            self.has_met_a_function |= hasattr(node, "_forward_cls") and kind not in _LINEAR
            is_mean = kind == "Mean" or (kind in _REDUCING and node._saved_reduction == _MEAN)
            if kind == "LogSoftmax":
                self._outer.add(mean)
                self._watch(node, chain, self._measure_softmax)
            elif is_mean and mean is None:
                self._watch(mean := node, chain, self._measure_mean)
            elif (kind == "Sum" or kind in _REDUCING - _OF_A_SOFTMAX) and mean is None:
                self._watch_sum(node, chain)
            elif (mark := mark_of(node)) and self._looks_inside(
                mark, node, result, chain, mean, depth
            ):
                continue
            elif hasattr(node, "_forward_cls") and kind not in _LINEAR:
                self.function = self.function if self.hides_a_term else kind
                self.hides_a_term |= not depth
            if kind in _OF_A_SOFTMAX and is_loss_parallel():
                self._watch_labels(node)
            if kind in ("Mul", "Div"):
                self._watch_ratio(node)
            depth += bool(depth) or kind in ("Sum", "Mean", *_REDUCING)
            for place, (later, number) in enumerate(node.next_functions if kind in _LINEAR else ()):
                if later is not None and depth < _DEEPEST:
                    step = ((node, place),) if kind in ("Mul", "Div") else ()
                    waiting.append((later, number, (*chain, *step), mean, depth))

    def _looks_inside(
        self, mark: Any, node: Any, result: int, chain: Any, mean: Any, depth: int
    ) -> bool:
        """Follow the terms inside a compiled graph or a fused loss, if that can be done."""
        if isinstance(mark, GraphMark):
            inside = functools.partial(self.follow, chain=chain, depth=depth)
            return mean is not None or mark.show_uncompiled(inside)
        if not isinstance(mark, FunctionMark) or result not in mark.results:
            return False
        if mark.results[result].numel() == 1:

            def as_one(node: Any, gradient: Tensor) -> None:
                self._measured[node] = self._fused.measure(mark, gradient)

            if is_known := self._fused.learn(mark, result):
                self._watch(node, chain, as_one, result)
            return is_known
        if token_weights(mark, result, mark.results[result]) is None:
            return False

        def by_token(node: Any, gradient: Tensor) -> None:
            weights = token_weights(mark, result, gradient)
            assert weights is not None
            self._measure_tokens(node, weights, gradient.dtype, kind="softmax", has_labels=True)

        self._outer.add(mean)
        self._watch(node, chain, by_token, result)
        return True

    def _watch(
        self, node: Any, chain: Any, measure: Callable[[Any, Tensor], None], result: int = 0
    ) -> None:
        def hook(gradients: Sequence[Tensor | None]) -> None:
            with self._journal.aside("loss"):
                if (gradient := gradients[result]) is not None:
                    measure(
                        node, local(gradient) if node in self._by_labels else for_all_rows(gradient)
                    )

        if node not in self._chains:
            self._chains[node] = chain
            self._handles.append(node.register_prehook(hook))

    def _watch_labels(self, node: Any) -> None:
        def hook(gradients: Sequence[Any]) -> None:
            with self._journal.aside("loss"):
                if hasattr(gradients[0], "placements"):
                    self._by_labels[node.next_functions[0][0]] = label_weights(node, gradients[0])

        self._handles.append(node.register_prehook(hook))

    def _watch_ratio(self, node: Any) -> None:
        def hook(given: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
            with self._journal.aside("loss"):
                for place, own in enumerate(given):
                    if own is not None and received[0] is not None and received[0].numel() == 1:
                        self._ratios[node, place] = float(local(own) / local(received[0]))

        self._handles.append(node.register_hook(hook))

    def _measure_mean(self, node: Any, gradient: Tensor) -> None:
        if gradient.numel() == 1:  # or else it is a mean within each row
            epsilon = torch.finfo(gradient.dtype).eps
            self._measured[node] = {"total": float(gradient), "epsilon": epsilon}

    def _watch_sum(self, node: Any, chain: Any) -> None:
        """Find the counts by which a division would make a mean of this sum."""
        if node in self._chains:
            return
        counts = self._counts[node] = []
        self._watch(node, chain, self._measure_mean)

        def count_elements(given: Sequence[Tensor | None], _: Any) -> None:
            if given[0] is not None:
                counts.extend([given[0].numel(), *given[0].shape[:1]])

        def count_unmasked(given: Sequence[Tensor | None], _: Any) -> None:
            with self._journal.aside("loss"):
                live = [own for own in given if own is not None]
                if len(live) == 1 and (weight := self._measured.get(node, {}).get("total")):
                    counts.append(float(local(live[0]).sum(dtype=torch.float32)) / weight)

        self._handles.append(node.register_hook(count_elements))
        if (below := node.next_functions[0][0]) is not None and kind_of_node(below) in _MASKING:
            self._handles.append(below.register_hook(count_unmasked))

    def _measure_softmax(self, node: Any, gradient: Tensor) -> None:
        if node in self._by_labels:
            weights = self._by_labels[node]
            return self._measure_tokens(
                node, weights, gradient.dtype, kind="softmax", has_labels=True
            )
        dim = dim_of(node)
        weights = -gradient.sum(dim, dtype=torch.float32).flatten().cpu().double()
        live = weights[weights != 0]
        largest = -gradient.amin(dim).flatten().cpu().double()[weights != 0]
        has_labels = bool(((largest > 0.75 * live) & (largest < 1.01 * live)).all())
        self._measure_tokens(node, weights, gradient.dtype, kind="softmax", has_labels=has_labels)

    def _measure_tokens(self, node: Any, weights: Tensor, dtype: torch.dtype, **more: Any) -> None:
        if len(live := weights[weights != 0]):
            epsilon = torch.finfo(dtype).eps
            self._measured[node] = {
                "total": float(live.sum()),
                "count": len(live),
                "positions": len(weights),
                "is_even": bool(live.max() - live.min() <= (1e-3 + 2 * epsilon) * live.max()),
                "is_signed": bool((live < 0).any()),
                "epsilon": epsilon,
                **more,
            }

    def found(self) -> tuple[tuple[Term, ...], tuple[PlainSum, ...]]:
        """The terms, and if there are none, the plain sums."""
        for handle in self._handles:
            handle.remove()
        terms = {node: self._term(node) for node in self._chains if node in self._measured}
        sums = {node: terms.pop(node) for node in self._counts if node in terms}
        means = (_as_a_mean(term, self._counts[node]) for node, term in sums.items())
        if found := tuple(terms.values()) or tuple(filter(None, means)):
            return found, ()
        counts = ([round(n) for n in self._counts[node] if math.isfinite(n)] for node in sums)
        return (), tuple(PlainSum(term, tuple(own)) for term, own in zip(sums.values(), counts))

    def _term(self, node: Any) -> Term:
        ratios = [(kind_of_node(at[0]), self._ratios.get(at, 1.0)) for at in self._chains[node]]
        inside = "outer" if node in self._outer else "mean"
        return Term(
            line=self._line_of(node),
            coefficient=math.prod(ratio for kind, ratio in ratios if kind == "Mul"),
            divisors=tuple(1 / ratio for kind, ratio in ratios if kind == "Div" and ratio),
            **{"kind": inside, **self._measured[node]},
        )
