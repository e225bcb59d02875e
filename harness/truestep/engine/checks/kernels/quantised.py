"""Judging quantisation: each cast to 8 bits, and each reading of what it gave.

A library's scaling is held to what any recipe must do, so no library is its own reference.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Iterable

import torch
from torch import Tensor

from truestep.capture.tape.arguments import decode_argument
from truestep.capture.tape.quantised import Quantised
from truestep.capture.tape.samples import StoredCalls
from truestep.engine.checks.kernels.measures import Deviation, wrong_elements
from truestep.engine.measure.floors import MARGIN, distance, norm
from truestep.engine.measure.formats import epsilon_of, gaps_at, largest_in, rounded_to
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause

_READING_FLOOR = 2.0**-8
"""Scales and results may be kept in bfloat16, and hardware sums 8-bit products in about 14 bits."""
_DEVIATIONS = 6.0
_KERNELS = {
    "cast": ("aten._to_copy", "aten.copy_"),
    "values": ("aten._to_copy",),
    "product": ("aten._scaled_mm", "aten._int_mm"),
}
_FEWER_BITS = (1, 3, 7, 15, 31, 63)
"""The largest values of the narrower formats that are kept in int8."""


def judge_quantised(stored: StoredCalls, step: int, blamed: Iterable[str] = ()) -> Verdict:
    """What is wrong in each type gets one finding, unless it or its kernel is `blamed` already."""
    verdict, named = Verdict(), set(blamed)
    for record in stored.samples.quantised:
        is_cast = record.kind == "cast"
        samples = stored.contents[record.content].view(torch.float64).view(2 if is_cast else 6, -1)
        if not samples[0].isfinite().all() or not samples[0].any():
            continue  # an overflow came before it, or there is nothing to see
        if is_cast:
            scaled, actual = samples
            fault = _wrong_rounding(record, scaled, actual)
            fault = fault or _wrong_range(record, scaled, actual, step)
        else:
            fault = _wrong_reading(record, samples[:3], samples[3:])
        name = _name(record)
        verdict.judged += 1
        verdict.operators[name] = verdict.operators.get(name, 0) + 1
        if fault and named.isdisjoint((name, *_KERNELS[record.kind])):
            named.add(name)
            verdict.findings.append(_finding(record, step, fault))
    return verdict


def wrong_cast(actual: Tensor, exact: Tensor, is_random: bool) -> Deviation | None:
    """A kernel's cast to an 8-bit float must give the nearest number, or if `is_random` a next one.

    What is out of range may saturate or overflow, since hardware does either.
    """
    dtype, actual = actual.dtype, actual.double()
    top, gaps = largest_in(dtype), gaps_at(exact, dtype)
    is_near = (actual - exact.clamp(-top, top)).abs() <= gaps * (1 if is_random else 0.5 + 2.0**-16)
    wrong = ~(is_near | (~(exact.abs() <= top) & ~actual.isfinite()))
    right = rounded_to(exact, dtype).clamp(-top, top)
    return Deviation(wrong_elements(wrong, actual, right, ())) if wrong.any() else None


def _name(record: Quantised) -> str:
    words = {"cast": "the cast to", "values": "the reading of", "product": "the product of"}
    return f"{words[record.kind]} {record.dtype}"


def _finding(record: Quantised, step: int, fault: Deviation) -> Finding:
    name, where = _name(record), f"in {record.where}, " if record.where else ""
    finding = Finding.of(
        "wrong_result",
        ("operator", step, name),
        error=fault.error,
        limit=fault.limit,
        factor=fault.factor,
        call=f"{where}for a tensor of shape {list(record.shape)}",
        what=fault.what,
    )
    finding = dataclasses.replace(finding, module=record.where, operator=name)
    return finding.because(cause("wrong_quantisation", operator=name, evidence=""))


def _format(record: Quantised) -> tuple[torch.dtype, float]:
    """The cast's type, and the largest value that it means to use."""
    dtype = decode_argument({"torch": record.dtype}, int)
    if dtype.is_floating_point:
        return dtype, largest_in(dtype)
    stated = record.largest if record.bound is None else record.bound
    return dtype, stated if stated in _FEWER_BITS else largest_in(dtype)


def _wrong_rounding(record: Quantised, scaled: Tensor, actual: Tensor) -> Deviation | None:
    dtype, top = _format(record)
    if top < largest_in(dtype) <= round(float(scaled.abs().max())) <= largest_in(dtype) + 1:
        top = largest_in(dtype)  # the scale was made for all 8 bits
    # Whole numbers have one more below zero, which a recipe may use or not.
    low = torch.where(actual == -top - 1, -top - 1, -top)
    right = scaled.clamp(max=top).maximum(low)
    errors, gaps = actual - right, gaps_at(right, dtype)
    slack = 2 * record.epsilon * right.abs()
    wrong = ~(errors.abs() <= gaps * (1 if record.is_random else 0.5) + slack)
    if wrong.any():
        worst = int((errors / gaps).abs().nan_to_num(math.inf).masked_fill(~wrong, 0).argmax())
        nearest = float(rounded_to(right, dtype)[worst])
        return Deviation(
            f"{int(wrong.sum())} of {len(wrong)} sampled values are wrong "
            f"({float(scaled[worst]):.5g} becomes {float(actual[worst]):g}, not {nearest:g})"
            f"{_pattern(right[wrong], actual[wrong], gaps[wrong])}"
        )
    # Each draw is off by at most half a gap on average, and they are independent.
    limit = _DEVIATIONS * norm(gaps) / 2 + float(slack.sum()) / 2
    lean = max(abs(float(errors.sum())), abs(float(errors @ right.sign())))
    if record.is_random and lean > limit:
        share = lean / float(gaps.sum())
        return Deviation(f"its stochastic rounding leans to one side, by {share:.2g} of a step")
    return None


def _pattern(right: Tensor, actual: Tensor, gaps: Tensor) -> str:
    """What the wrong values have in common."""
    sizes, is_smaller = actual.abs(), bool((actual.abs() < right.abs()).all())
    if not actual.isfinite().all() or (actual * right < 0).any():
        return "; it overflows, where it should saturate"
    if not actual.any():
        return f"; it flushes values of up to {float(right.abs().max()):.3g} to zero"
    if ((actual - right).abs() < gaps).all() and (is_smaller or (actual < right).all()):
        return f"; it rounds {'towards zero' if is_smaller else 'down'}, not to the nearest"
    if is_smaller and len(sizes.unique()) == 1:
        return f"; it clips at {float(sizes[0]):g}, below the range that its scale was made for"
    return ""


def _wrong_range(record: Quantised, scaled: Tensor, actual: Tensor, step: int) -> Deviation | None:
    """Whether the scale costs far more than one that fits the largest value would."""
    dtype, top = _format(record)
    if top < largest_in(dtype) or (record.is_unscaled and step <= 1):
        return None  # fewer bits clip on purpose, and a delayed scale starts at 1
    size, largest = norm(scaled), max(record.largest, float(scaled.abs().max()))
    fitted = scaled * (top / largest)
    noise = norm(gaps_at(fitted, dtype)) / math.sqrt(6 if record.is_random else 12) * largest / top
    # A power of two as the scale may clip the largest values by an eighth.
    limit = MARGIN * max(noise, size * max(epsilon_of(dtype) / 4, record.epsilon))
    if (error := distance(actual, scaled)) <= limit:
        return None
    how = "too large, so values saturate" if largest > top else "too small, so values are lost"
    words = f"its scale is {how}: the largest becomes {largest:.3g}, and the format holds {top:g}"
    return Deviation(words, error / size, limit / size)


def _wrong_reading(record: Quantised, nearest: Tensor, last: Tensor) -> Deviation | None:
    """Whether the values never come back to what the bytes stand for, under the cast's scale."""
    right, terms, actual = nearest
    if distance(actual, right) <= MARGIN * _READING_FLOOR * norm(terms):
        return None
    right, terms, actual = last
    if not actual.isfinite().all() and float(right.abs().max()) > torch.finfo(torch.float16).max:
        return None  # a loss scaler provokes that
    size, limit = norm(right), MARGIN * _READING_FLOOR * norm(terms)
    factor = float(actual @ right) / size**2
    fits = distance(actual, factor * right) <= limit * abs(factor)
    if record.read_as:
        words = f"bytes that were cast to {record.dtype} are read as {record.read_as}"
    elif not actual.isfinite().all():
        words = "the result overflows before its scales are undone"
    elif fits:
        words = f"the result is ×{factor:.4g} of the right one, so it undoes another scale"
    else:
        words = "the result is not what the values stand for, under the scales of their casts"
    error = distance(actual, right) / size
    return Deviation(
        words, error if math.isfinite(error) else None, limit / size, factor if fits else None
    )
