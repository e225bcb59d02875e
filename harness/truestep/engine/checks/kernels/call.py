"""Judging one call. Twins run only while a result is over the limit that needs none."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.capture.tape.arguments import is_inexact, is_product
from truestep.capture.tape.scales import is_8_bit
from truestep.engine.checks.kernels.choices import is_unordered, wrong_choices
from truestep.engine.checks.kernels.measures import (
    Deviation,
    Measure,
    Precision,
    as_real,
    wrong_elements,
)
from truestep.engine.checks.kernels.quantised import wrong_cast
from truestep.engine.checks.kernels.rerun import Place, Rerun, Results, Way
from truestep.engine.measure.floors import BEYOND_REACH, FLOAT32_EPSILON, MOST_TWINS
from truestep.errors import Unsupported
from truestep.numerics import Numerics

_EPSILONS = {"tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
_LEAST_ROUNDINGS = 32
"""Float32 kernels differ by a few roundings in their formulas, and by √n in a sum of n terms."""
_TWINS_TO_BE_SURE = 8
_NO_CONSTANTS = re.compile(r"(_to_copy|copy|clone|cat|add|sub|mul|sum|b?mm|addmm|convolution)_?")
_NEVER_ROUNDS = re.compile(
    r"aten\.((floor|ceil|trunc|round|sign|gather|index_select|embedding|(slice|select)_backward)_?"
    r"\.default|scatter_?\.src)"
)
_ADDS_IN_PLACE = re.compile(
    r"index_add|index_put|scatter|embedding|put_|(pool|upsample|pad|unfold|sampler).*backward|col2im"
)
"""Operators whose kernels add up in the result's own type, so that long sums may be far off."""
_UPDATES = re.compile(r"(_foreach_)?(add|sub|mul|div|addcmul|addcdiv|lerp)_|_fused_\w+_")


@dataclass
class CallOutcome:
    exact: Results
    fault: tuple[Place, Deviation] | None = None
    closest: float = 0.0
    twins: int = 0
    is_blind: bool = False
    is_in_float64: bool = True


def judge_call(call: Rerun, numerics: Numerics | None) -> CallOutcome:
    """Judge one call. Without declared `numerics`, torch's switches at that call count."""
    try:
        outcome = CallOutcome(call.run(Way()))
    except Unsupported:
        outcome = CallOutcome(call.run(Way(torch.float32)), is_in_float64=False)
    if not outcome.exact:
        raise Unsupported("it has no result that can be compared")
    measures: dict[Place, Measure] = {}
    for place, exact in outcome.exact.items():
        actual = call.actual[place]
        if actual.shape != exact.shape:
            if actual.numel() == exact.numel() and place != ("result", 0):
                exact = exact.reshape(actual.shape)  # statistics, which kernels shape as they like
            else:
                words = f"has shape {list(actual.shape)}, not {list(exact.shape)}"
                outcome.fault = place, Deviation(words)
                return outcome
        if place[0] == "input" and place[1] not in call.written:
            outcome.fault = place, Deviation("is changed, though the operator only reads it")
        elif not is_inexact(actual):
            outcome.fault = _whole_numbers(call, place, exact)
        elif is_8_bit(actual.dtype) and call.name in ("_to_copy", "copy_"):
            fault = wrong_cast(actual, exact, bool(numerics and numerics.stochastic_rounding))
            outcome.fault = (place, fault) if fault else None
        elif not _is_nearest(actual, exact):  # as most are
            if is_unordered(call.name, call.named):
                actual, exact = (t.sort(call.named["dim"]).values for t in (actual, exact))
            is_update = place[0] == "input" and _UPDATES.fullmatch(call.name)
            before = call.inputs[place[1]] if is_update else None
            measures[place] = Measure(actual, exact, before, _precision(call, numerics))
        if outcome.fault:
            return outcome
    if measures:
        _settle(call, measures, _precision(call, numerics), outcome)
    return outcome


def _is_nearest(actual: Tensor, exact: Tensor) -> bool:
    pair = actual, exact.to(actual.dtype)
    return torch.equal(*(map(as_real, pair) if actual.is_complex() else pair))  # as for complex32


def _whole_numbers(call: Rerun, place: Place, exact: Tensor) -> tuple[Place, Deviation] | None:
    actual = call.actual[place]
    is_index = place == ("result", 1) or call.name.startswith("arg")
    is_index |= place[0] == "input" and call.named.get("indices") is call.inputs[place[1]]
    wrong = wrong_choices(call.name, call.named, actual, exact) if is_index else actual != exact
    if wrong.any() and any(
        isinstance(own, float) or _is_scalar(own) for own in call.named.values()
    ):
        # A comparison may round its scalar to the tensor's type first.
        for way in Way(None), Way(scalars=_narrowest(call)):
            with contextlib.suppress(Unsupported):
                wrong &= actual != call.run(way)[place]
    return (
        (place, Deviation(wrong_elements(wrong, actual, exact, call.value(place).cut)))
        if wrong.any()
        else None
    )


def _is_scalar(value: object) -> bool:
    return type(value) is int or (isinstance(value, Tensor) and not value.ndim)


def _settle(
    call: Rerun, measures: dict[Place, Measure], precision: Precision, outcome: CallOutcome
) -> None:
    excesses = {place: measure.excess() for place, measure in measures.items()}

    def widen(way: Way, most: float = math.inf) -> None:
        over = [place for place, excess in excesses.items() if excess > 1]
        if over and not _NEVER_ROUNDS.fullmatch(call.sample.operator):
            outcome.twins += 1
            with contextlib.suppress(Unsupported):
                twin = call.run(way)
                for place in over:
                    own = twin[place] if way.nudge else twin[place].to(call.actual[place].dtype)
                    measures[place].widen(own, not way.nudge, most)
                    excesses[place] = measures[place].excess()

    generator = torch.Generator().manual_seed(0)

    def nudge(place: int, tensor: Tensor) -> Tensor:
        is_updated = place in call.written and _UPDATES.fullmatch(call.name)
        size = max(precision.epsilon / 2, FLOAT32_EPSILON if is_updated else precision.least)
        noise = torch.empty(tensor.shape, dtype=torch.float64)
        return tensor.mul_(noise.uniform_(1 - size, 1 + size, generator=generator))

    exactly = torch.float64 if outcome.is_in_float64 else torch.float32
    # The CPU's kernel may be the very one under test, so it excuses no gross error.
    gross = math.inf if _ADDS_IN_PLACE.search(call.name) else math.sqrt(precision.epsilon)
    widen(Way(None), gross)
    if precision.epsilon > FLOAT32_EPSILON:
        widen(Way(torch.float32), gross)
    # A fused optimizer does its arithmetic in float32, whatever its tensors' type.
    is_fused = call.name.startswith("_fused_")
    widen(Way(exactly, scalars=torch.float32 if is_fused else _narrowest(call)))
    for twins in range(MOST_TWINS):
        worst = max(excesses.values(), default=0)
        if worst <= 1 or (worst > BEYOND_REACH and twins >= _TWINS_TO_BE_SURE):
            break
        widen(Way(exactly, nudge=nudge))
    if over := [place for place, excess in excesses.items() if excess > 1]:
        outcome.fault = over[0], measures[over[0]].fault(call.value(over[0]).cut)
    else:
        outcome.closest = max(excesses.values(), default=0.0)
        outcome.is_blind = sum(m.is_blind() for m in measures.values()) == len(outcome.exact)


def _narrowest(call: Rerun) -> torch.dtype:
    read = (t for t, value in zip(call.inputs, call.sample.inputs) if value.content)
    read = (t for t in read if t.element_size() > 1)  # 8-bit operands are widened, with no rounding
    types = {t.real.dtype for t in (*read, *call.actual.values()) if is_inexact(t)}
    return max(types | {torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)


def _precision(call: Rerun, numerics: Numerics | None) -> Precision:
    if _NEVER_ROUNDS.fullmatch(call.sample.operator):
        return Precision(FLOAT32_EPSILON, FLOAT32_EPSILON, 0.0)
    epsilon = torch.finfo(_narrowest(call)).eps
    has_constants = not _NO_CONSTANTS.fullmatch(call.name)
    shared = epsilon / (2 if has_constants else 8)
    if is_product(call.sample.operator):
        declared = (
            ["tf32" * numerics.tf32, numerics.compute] if numerics else [call.sample.products]
        )
        # Hardware sums the products of 8-bit floats in fewer bits than float32 has.
        declared += ["bf16"] * call.name.startswith("_scaled_mm")
        narrowed = max(_EPSILONS.get(name, 0.0) for name in declared)
        if narrowed > epsilon and epsilon == FLOAT32_EPSILON:
            # Hardware may cut the operands, not round them. One operand may be a single number,
            # which loses up to all of `narrowed`, while the other loses half of it on average.
            epsilon, shared = 2 * narrowed, 1.5 * narrowed
    roundings = max(_LEAST_ROUNDINGS, math.sqrt(_longest_sum(call)))
    return Precision(epsilon, roundings * FLOAT32_EPSILON, shared)


def _longest_sum(call: Rerun) -> float:
    """At most about how many terms go into one element of a result."""
    shapes = [tensor.shape for tensor in call.inputs if tensor.ndim]
    largest = max((shape.numel() for shape in shapes), default=0)
    keeps_size = all(result.numel() == largest for result in call.actual.values())
    if not shapes or (keeps_size and "dim" not in call.named and not is_product(call.name)):
        return 1
    if "conv" in call.name:
        return max(shape.numel() / max(1, min(shape[:2])) for shape in shapes)
    smallest = min(result.numel() for result in call.actual.values())
    return max([largest / max(1, smallest), *(max(shape) for shape in shapes)])
