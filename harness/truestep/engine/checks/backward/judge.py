"""The judge of a pass's pieces. It runs wherever the pass does, and keeps nothing of a piece."""

from __future__ import annotations

import dataclasses
import functools
from typing import Callable, Sequence

import torch

from truestep.capture.pieces.piece import GraphCall, MustWait, Piece, Repeat, TooLarge
from truestep.engine.checks.backward.graphs import divergence, explained, judge_graph
from truestep.engine.checks.backward.invariants import judge_repeats
from truestep.engine.checks.backward.pieces import is_meant, judge_piece
from truestep.engine.measure.floors import report
from truestep.engine.oracles.functions import CANCELS, not_the_derivative
from truestep.errors import Unsupported
from truestep.findings import Finding
from truestep.findings.causes import cause
from truestep.protocol.observed import Pieces

_MOST_WAITING_BYTES = 64 << 20


def _size(piece: Piece) -> int:
    tensors = (*piece.inputs.values(), *piece.incoming.values(), *piece.given.values())
    return sum(own.numel() * own.element_size() for own in tensors)


def _is_torchs(name: str) -> bool:
    return name.startswith("aten.")


class PieceJudge:
    def __init__(self, memory: int, step: Callable[[], int]) -> None:
        self._memory, self._step = memory, step
        self._found = Pieces()
        self._failed: set[str] = set()
        """What has been found wrong. It would fail again, and a failure's twins are slow."""
        self.waiting: dict[str, tuple[Piece, int]] = {}
        """By name, the pieces that may not be called yet, each with its step."""

    def take(self) -> Pieces:
        """What was judged since the last call."""
        found, self._found = self._found, Pieces()
        return found

    def left_out(self, name: str, why: str | Unsupported) -> None:
        # torch's own formulas are right, and `kernels` judges the operators that they call.
        is_gap = isinstance(why, TooLarge) or not _is_torchs(name)
        own = self._found.gaps if is_gap else self._found.verdict.operators_not_judged
        own.setdefault(name, str(why))

    def _add(self, finding: Finding, may_be_meant: bool = False) -> None:
        report(self._found.warnings if may_be_meant else self._found.verdict, finding)

    def _count(self, way: str, name: str) -> None:
        counts = self._found.judged.setdefault(way, {})
        counts[name] = counts.get(name, 0) + 1

    def piece(self, piece: Piece) -> None:
        is_torchs = _is_torchs(piece.name)
        if piece.name in self._failed or piece.is_idle or not piece.given:
            return
        # A scaler provokes overflows, and `kernels` sees those of torch's own operators.
        may_overflow = is_torchs or piece.arithmetic.narrowest == torch.float16
        if may_overflow and not all(own.isfinite().all() for own in piece.given.values()):
            return
        try:
            outcome = judge_piece(piece, self._step(), self._memory)
        except Unsupported as reason:
            if not (isinstance(reason, MustWait) and self._keeps(piece)):
                self.left_out(piece.name, reason)
            return
        findings, outcome.verdict.findings = outcome.verdict.findings, []
        self._found.verdict.absorb(outcome.verdict)
        if findings and piece.communicates:
            self.left_out(piece.name, "its backward pass has a collective")
            return
        self._count("called" if outcome.was_called else "replayed", piece.name)
        if findings and outcome.is_harmless:
            self._found.verdict.note(CANCELS.format(piece.name))
        elif findings:
            self._report(piece, findings[0], is_torchs)

    def _keeps(self, piece: Piece) -> bool:
        """Keep the last call of a function, if that holds nothing but small copies."""
        others = [own for name, (own, _) in self.waiting.items() if name != piece.name]
        is_live = (
            name.startswith("weight") or own.requires_grad or isinstance(own, torch.nn.Parameter)
            for name, own in piece.inputs.items()
        )
        if any(is_live) or sum(map(_size, (piece, *others))) > _MOST_WAITING_BYTES:
            return False
        given = {name: own.clone() for name, own in piece.given.items()}  # the job clips its own
        self.waiting[piece.name] = dataclasses.replace(piece, given=given), self._step()
        return True

    def judge_waiting(self) -> None:
        """Call it once the job has finished."""
        now = self._step
        while self.waiting:
            piece, step = self.waiting.popitem()[1]
            self._step = functools.partial(int, step)
            self.piece(dataclasses.replace(piece, must_wait=False))
        self._step = now

    def _report(self, piece: Piece, measured: Finding, is_torchs: bool) -> None:
        finding, may_be_meant = not_the_derivative(measured), False
        if is_torchs:
            why = cause("torchs_backward", operator=piece.name)
            why = cause("replicated_differs") if piece.is_distributed else why
            finding = (measured if measured.stage == "forward" else finding).because(why)
        elif may_be_meant := is_meant(piece):
            finding = finding.because(cause("passes_gradient_through", function=piece.name))
        if not may_be_meant:
            self._failed.add(piece.name)
        line = piece.backward_line or piece.place.line
        self._add(dataclasses.replace(finding, module=piece.place.module, line=line), may_be_meant)

    def graph(self, call: GraphCall) -> None:
        if call.name in self._failed:
            return
        verdict = judge_graph(call, self._step())
        if verdict.findings:
            node, may_be_a_draw = divergence(verdict, call)
            if call.opaque and may_be_a_draw:
                self.piece(call.opaque())
                return
            self._failed.add(call.name)
            verdict = explained(verdict, call, node)
        self._count("compiled", call.name)
        self._found.verdict.absorb(verdict)

    def repeats(self, repeats: Sequence[Repeat], compared: int) -> None:
        self._found.compared += compared
        found = list(judge_repeats(repeats, self._step()))
        if found:  # every piece that read such a tensor is off too, and is not to blame
            own = self._found.verdict
            own.findings = [f for f in own.findings if f.kind != "not_the_derivative"]
        for finding, may_be_meant in found:
            self._add(finding, may_be_meant)
