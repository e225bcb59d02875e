"""One piece's gradients against the derivative of its own forward pass."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from truestep.capture.pieces.piece import BYTES_TO_REPLAY, Arithmetic, MustWait, Piece, require_room
from truestep.capture.samples import outline
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.format import Recording
from truestep.capture.tape.slots import is_plain
from truestep.engine.measure.arithmetic import twin_kernels
from truestep.engine.measure.floors import (
    LEAST_FLOOR,
    MARGIN,
    Gauge,
    distance,
    norm,
    settle,
    tally,
)
from truestep.engine.measure.formats import MOST_LOST
from truestep.engine.oracles.differences import Differences
from truestep.engine.oracles.functions import cancels
from truestep.engine.oracles.tape import Replay, Result
from truestep.engine.oracles.unquantised import Unquantised
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.numerics import Numerics

_MOST_OF_AN_OPERATOR = 1 << 24
"""Beyond so many elements, an operator that cannot be cut is called on its device instead."""
_MOST_GROUPS = 6
_ELEMENTS_FOR_A_FACTOR = 256
_SAME_RESULT = 8
"""A call that is made again must give its result within so many roundings."""


@dataclass
class PieceOutcome:
    verdict: Verdict = field(default_factory=Verdict)
    was_called: bool = False
    is_harmless: bool = False
    """Whether the errors that were found cancel, since they lie between copies of one value."""


def judge_piece(piece: Piece, step: int, memory: int) -> PieceOutcome:
    """Replay the piece in float64, or else call it. Raises `Unsupported` if neither can be done."""
    tensors = [*piece.given.values(), *piece.incoming.values()]
    if not all(map(is_plain, (*tensors, *(piece.inputs[name] for name in piece.given)))):
        raise Unsupported("its tensors are not dense ones of torch's own class")
    elements = sum(tensor.numel() for tensor in (*piece.inputs.values(), *piece.incoming.values()))
    fits = elements * BYTES_TO_REPLAY <= memory
    if (
        piece.recording
        and fits
        and (piece.backward_line or piece.judges_results or elements <= _MOST_OF_AN_OPERATOR)
    ):
        try:
            with unseen():
                return _replayed(piece, piece.recording, step)
        except Unsupported:
            pass
    require_room(piece.incoming.values(), memory)
    if piece.must_wait and piece.again:
        raise MustWait("it must be called, and cannot be kept until the job ends; use `watch`")
    return _called_unquantised(piece, step) if piece.quantises else _called(piece, step)


def _word(arithmetic: Arithmetic) -> Any:
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(arithmetic.narrowest, "fp32")


def _replayed(piece: Piece, recording: Recording, step: int) -> PieceOutcome:
    tape, places = recording.tape, sorted({*piece.incoming, *piece.results})
    seeds = {tape.roots[n]: gradient.cpu() for n, gradient in piece.incoming.items()}
    if len(seeds) < len(piece.incoming) or max(places) >= len(tape.roots):
        raise Unsupported("its results are not those of its calls")
    tape = dataclasses.replace(tape, roots=tuple(tape.roots[n] for n in places))
    stored = {**recording.tensors, **{f"seed/{root}": seed for root, seed in seeds.items()}}
    inputs = {leaf.name: piece.inputs[leaf.name].detach().cpu() for leaf in tape.leaves}
    replay = Replay(Recording(tape, stored), inputs.__getitem__)
    replay.only_seeded = True
    replay.overwrites = any("out" in c.kwargs or "_." in c.operator for c in tape.calls)
    replay.overwrites |= any("batch_norm" in call.operator for call in tape.calls)
    exact, given = replay.run(), {name: own.cpu() for name, own in piece.given.items()}
    if not all(own.isfinite().all() for own in exact.gradients.values()):
        raise Unsupported("its calls have no finite derivative")

    def outlines(result: Result) -> dict[int, Tensor]:
        return {n: outline(root) for n, root in zip(places, result.roots) if n in piece.results}

    right = {name: exact.gradients.get(name, torch.zeros(own.shape)) for name, own in given.items()}
    gauges = {name: _gauge("gradient", step, piece, given[name], right[name]) for name in given}
    right_results = outlines(exact)
    results = {
        n: _gauge("forward", step, piece, piece.results[n], own) for n, own in right_results.items()
    }
    # A gradient that is zero only in exact arithmetic is as noisy as its neighbours are large.
    typical = max(
        (g.size / math.sqrt(max(1, given[n].numel())) for n, g in gauges.items()), default=0
    )
    for name, gauge in gauges.items():
        noise = LEAST_FLOOR * typical * math.sqrt(given[name].numel())
        gauge.widen(noise * (gauge.size < noise and not piece.backward_line))
    factors: dict[str, list[float]] = {name: [0.0] for name in given}

    def run_twin(number: int) -> None:
        with twin_kernels(Numerics(compute=_word(piece.arithmetic), tf32=piece.arithmetic.tf32)):
            twin = replay.run(number, piece.arithmetic.nudge)
        for name in twin.gradients.keys() & gauges.keys():
            gauges[name].widen(distance(twin.gradients[name], right[name]))
            factors[name].append(_factor_off(twin.gradients[name], right[name]))
        for place, noisy in outlines(twin).items():
            results[place].widen(distance(noisy, right_results[place]))

    outcome, every = PieceOutcome(), [*gauges.values(), *results.values()]
    if any(gauge.over for gauge in every):
        outcome.verdict.twins += settle(every, run_twin, replay.is_smooth, gives_up=False)
    if not piece.judges_results and any(gauge.over for gauge in results.values()):
        raise Unsupported("its calls do not give its results")
    # Values that went through numpy, or past the dispatcher, are constants on a tape.
    has_constants = any("lift_fresh" in call.operator for call in tape.calls)
    if any(g.over and (has_constants or n not in exact.gradients) for n, g in gauges.items()):
        raise Unsupported("its calls may not be all that it computes")
    tally(outcome.verdict, every if piece.judges_results else list(gauges.values()))
    if wrong := [name for name, gauge in gauges.items() if gauge.over]:
        errors = [(piece.inputs[n], given[n].double() - right[n], gauges[n].limit) for n in wrong]
        outcome.is_harmless = not any(e.is_complex() for _, e, _ in errors) and cancels(errors)
    elif piece.backward_line:
        _judge_factors(outcome.verdict, piece, gauges, given, right, factors, run_twin)
    return outcome


def _gauge(stage: str, step: int, piece: Piece, actual: Tensor, exact: Tensor) -> Gauge:
    if actual.shape != exact.shape:
        raise Unsupported("its calls give another shape")
    if actual.is_complex() or exact.is_complex():
        actual, exact = (torch.view_as_real((t + 0j).resolve_conj()) for t in (actual, exact))
    gauge = Gauge.measure(stage, step, piece.name, actual, exact)
    gauge.widen(distance(exact.to(actual.dtype), exact))
    return gauge


def _factor_off(actual: Tensor, exact: Tensor) -> float:
    if actual.is_complex() or exact.is_complex():
        return 0.0
    along = float(actual.double().flatten() @ exact.double().flatten())
    return along / norm(exact) ** 2 - 1 if exact.any() else 0.0


def _judge_factors(
    verdict: Verdict,
    piece: Piece,
    gauges: Mapping[str, Gauge],
    given: Mapping[str, Tensor],
    right: Mapping[str, Tensor],
    factors: Mapping[str, Sequence[float]],
    run_twin: Any,
) -> None:
    """Report a gradient that is too large or too small by less than its noise, which averages out.

    A healthy one is off by as much as its twins, and by the rounding of two constants.
    """

    def limit(name: str) -> float:
        spread = norm(right[name].square()) / (gauges[name].size ** 2 or math.inf)
        chance = 6 * spread * gauges[name].floor / (gauges[name].size or math.inf)
        twins = MARGIN * max(map(abs, factors[name]))
        return max(piece.arithmetic.epsilon * 0.9, MARGIN * LEAST_FLOOR, chance, twins)

    for name, gauge in gauges.items():
        off = _factor_off(given[name], right[name])
        if given[name].numel() >= _ELEMENTS_FOR_A_FACTOR and abs(off) > limit(name):
            for number in range(4):
                run_twin(number)
            if abs(off) > limit(name):
                where = gauge.stage, gauge.step, gauge.name
                figures: Any = {"error": abs(off), "limit": limit(name), "factor": 1 + off}
                verdict.findings[:] = [Finding.of("over_limit", where, **figures)]


def _called_unquantised(piece: Piece, step: int) -> PieceOutcome:
    """Hold a quantised call's gradients to the slope that it has without its rounding."""
    if (again := piece.again) is None or Unquantised.is_in_force():
        return _called(piece, step)

    def unrounded(changed: Mapping[str, Tensor]) -> Sequence[Tensor]:
        with Unquantised():
            return again(changed)

    # The gradients were rounded, and in a format that the forward pass does not show.
    return _called(dataclasses.replace(piece, again=unrounded, results={}), step, MOST_LOST)


def _called(piece: Piece, step: int, lost: float = 0.0) -> PieceOutcome:
    if piece.again is None:
        raise Unsupported("its forward pass has a collective, or is a CUDA graph")
    if any(tensor.is_complex() for tensor in (*piece.given.values(), *piece.incoming.values())):
        raise Unsupported("it cannot be replayed, and is complex")
    outcome, where = PieceOutcome(was_called=True), ("gradient", step, piece.name)
    if not all(gradient.isfinite().all() for gradient in piece.given.values()):
        outcome.verdict.findings.append(Finding.of("not_finite", where))
        return outcome
    try:
        results = piece.again({})
    except Exception as error:
        said = str(error).partition("\n")[0]
        raise Unsupported(
            f"it cannot be called again ({type(error).__name__}: {said:.80})"
        ) from None
    near = max(_SAME_RESULT * piece.arithmetic.epsilon, MARGIN * LEAST_FLOOR)
    for place, real in piece.results.items():
        if not distance(outline(results[place]), real) <= near * norm(real):
            raise Unsupported("it gives another result each time that it is called")
    differences, names = Differences(piece, results, lost), list(piece.given)
    for group in filter(None, (names[first::_MOST_GROUPS] for first in range(_MOST_GROUPS))):
        slope = differences.slope(group)
        if slope.is_over:
            figures: Any = dataclasses.asdict(slope)
            outcome.verdict.findings.append(Finding.of("over_limit", where, **figures))
            break
        # No slope shows for an input that has no effect, and rightly gets no gradient.
        is_seen = slope.limit < 0.5 or not any(piece.given[name].any() for name in group)
        outcome.verdict.judged += is_seen
        outcome.verdict.blind += not is_seen
    if not (outcome.verdict.judged or outcome.verdict.findings):
        raise Unsupported("its results are too rough to show a slope")
    return outcome


def is_meant(piece: Piece) -> bool:
    """Whether a function hands on the gradient that it gets: all of it, some, or a multiple."""
    pairs = [
        (got.double(), gave.double())
        for got in piece.incoming.values()
        for gave in piece.given.values()
        if got.shape == gave.shape and not got.is_complex()
    ]
    return any(_is_multiple(got[gave != 0], gave[gave != 0]) for got, gave in pairs)


def _is_multiple(got: Tensor, gave: Tensor) -> bool:
    if not got.any():
        return False
    factor = float(got @ gave) / float(got @ got)
    if 2.0**-12 < abs(factor - 1) < 0.1:
        return False  # nobody scales a gradient by so little on purpose
    return distance(gave, factor * got) <= 2.0**-7 * norm(gave)
