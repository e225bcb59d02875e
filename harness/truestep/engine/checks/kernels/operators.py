"""The verdict on logs of calls: which operators are wrong, which are right, and which unknown."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import math
from typing import Any, Mapping

import torch

from truestep.capture.tape.arguments import is_product
from truestep.capture.tape.calls import gist
from truestep.capture.tape.places import ON_THE_TOUR
from truestep.capture.tape.samples import Sample, StoredCalls
from truestep.engine.checks.kernels.call import CallOutcome, judge_call
from truestep.engine.checks.kernels.measures import Deviation
from truestep.engine.checks.kernels.quantised import judge_quantised
from truestep.engine.checks.kernels.rerun import Place, Rerun, Results, Way
from truestep.engine.checks.kernels.rows import layouts_of
from truestep.engine.measure.arithmetic import round_to_tf32
from truestep.engine.measure.exact import same_bits
from truestep.engine.measure.floors import distance
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.findings.operators import Tried, tally
from truestep.numerics import Numerics
from truestep.workloads.kernels.examples import WORDS

_TORCH_IS_WRONG = "this torch's own CPU kernel is wrong on the tour's inputs too"


def judge_calls(
    logs: Mapping[str, StoredCalls], step: int, numerics: Numerics | None = None
) -> Verdict:
    """Judge logs of calls, by name. A wrong operator gets one finding, for its first fault.

    Without declared `numerics`, a product may use TF32 where torch's own switches allowed it.
    """
    verdict, left_out = Verdict(), 0
    wrong: dict[str, set[str]] = collections.defaultdict(set)
    for log, stored in logs.items():
        verdict.operators_not_judged.update(stored.samples.not_kept)
        left_out += stored.samples.left_out
        for name, dtype, why in stored.samples.refusals:
            verdict.tried.append(Tried(name, dtype, "refused", reason=why))
        for number, sample in enumerate(stored.samples.calls):
            if sample.dtype in (types := wrong[sample.name]):
                continue
            if finding := _judge(stored, sample, step, numerics, verdict):
                first = [] if types else [dataclasses.replace(finding, call=f"{log}#{number}")]
                verdict.findings += first
                types.add(sample.dtype)
        torchs = (
            name for name, why in verdict.operators_not_judged.items() if why == _TORCH_IS_WRONG
        )
        blamed = {*torchs, *(finding.tensor for finding in verdict.findings)}
        verdict.absorb(judge_quantised(stored, step, blamed))
    verdict.tried = tally(verdict.tried)
    if left_out:
        verdict.note("some operator calls were left out to save memory, first those that repeat")
    return verdict


def _judge(
    stored: StoredCalls, sample: Sample, step: int, numerics: Numerics | None, verdict: Verdict
) -> Finding | None:
    """Count one call in the verdict, and return what is wrong with it."""
    if sample.mishap:
        verdict.judged += 1
        layouts = layouts_of(sample)
        verdict.tried.append(Tried(sample.name, sample.dtype, "wrong", calls=1, layouts=layouts))
        return _about(sample, step, sample.mishap)
    try:
        with torch.no_grad():
            call = Rerun(stored, sample, numerics or Numerics())
            outcome = judge_call(call, numerics)
            if outcome.fault and _is_torchs_own(call, numerics):
                raise Unsupported(_TORCH_IS_WRONG)
    except Exception as error:  # torch lacks many kernels for its rarer types
        reason = str(error) if isinstance(error, Unsupported) else _failure(error)
        verdict.operators_not_judged.setdefault(sample.name, reason)
        verdict.tried.append(Tried(sample.name, sample.dtype, "not_judged", reason=reason))
        return None
    verdict.twins += outcome.twins
    if outcome.is_blind:
        verdict.blind += 1
        return None
    verdict.judged += 1
    verdict.operators[sample.name] = verdict.operators.get(sample.name, 0) + 1
    verdict.closest = max(verdict.closest, outcome.closest)
    verdict.tried.append(_row(sample, outcome))
    if _is_sampled(sample):
        verdict.note("large operator calls were judged on a sample of their rows")
    if not outcome.is_in_float64:
        verdict.note(f"{sample.name} is judged in float32, as it has no float64 kernel")
    if not outcome.fault:
        return None
    return _finding(call, step, *outcome.fault).because(_likely_cause(call, outcome))


def _failure(error: Exception) -> str:
    return f"judging it raised {type(error).__name__} ({gist(error)})"


def _likely_cause(call: Rerun, outcome: CallOutcome) -> Cause | None:
    assert outcome.fault is not None
    (place, fault), sample = outcome.fault, call.sample
    if _fits_tf32(call, place, outcome.exact):
        return cause("undeclared_tf32", where=f" in {sample.name}")
    if not sample.where.startswith(ON_THE_TOUR):
        return None
    if sample.where.endswith(WORDS["tail"]) and (fault.error or 0) < 1:
        return cause("narrow_accumulator", operator=sample.name)
    if fault.error == math.inf and call.actual[place].isnan().any():
        if sample.where.endswith(WORDS["unread"]):
            what = "`self`, though `beta` is 0"
            return cause("reads_too_much", operator=sample.name, what=what)
        if sample.where.endswith(tuple(WORDS.values())) and not sample.where.endswith(
            WORDS["edges"]
        ):
            what = "the NaN around its inputs, or in a result that it has not written"
            return cause("reads_too_much", operator=sample.name, what=what)
    return None


def _row(sample: Sample, outcome: CallOutcome) -> Tried:
    worst: float | None = outcome.closest
    if outcome.fault:
        error, limit = outcome.fault[1].error, outcome.fault[1].limit
        worst = error / limit if error and limit else None
    status = "wrong" if outcome.fault else "right"
    return Tried(sample.name, sample.dtype, status, "eager", 1, worst, layouts_of(sample))


def _is_torchs_own(call: Rerun, numerics: Numerics | None) -> bool:
    """Whether plain torch has this fault of the tour too.

    Such a fault says nothing of a stack, unless a real step meets it.
    """
    if not call.sample.where.startswith(ON_THE_TOUR):
        return False
    with contextlib.suppress(Exception):  # the fault then stands
        plain = copy.copy(call)
        results = call.run(Way(None, keeps_strides=True))
        plain.actual = {
            (kind, n): own
            for (kind, n), own in results.items()
            if kind == "result" or n in call.written
        }
        return _are_alike(plain.actual, call.actual) or bool(judge_call(plain, numerics).fault)
    return False


def _are_alike(these: Results, those: Results) -> bool:
    """Whether they have the same bits, so that the twins need not run again."""
    return these.keys() == those.keys() and all(same_bits(t, those[p]) for p, t in these.items())


def _fits_tf32(call: Rerun, place: Place, exact: Results) -> bool:
    """Whether most of the error goes once the operands are narrowed. A bias is not one of them."""
    actual = call.actual[place]
    if not is_product(call.sample.operator) or actual.dtype != torch.float32:
        return False

    def narrowed(cuts: bool, _: int, tensor: torch.Tensor) -> torch.Tensor:
        return round_to_tf32(tensor.float(), cuts).double() if tensor.ndim > 1 else tensor

    with contextlib.suppress(Exception), torch.no_grad():
        ways = (Way(nudge=functools.partial(narrowed, cuts)) for cuts in (False, True))
        left = min(distance(actual, call.run(way)[place]) for way in ways)
        return left < distance(actual, exact[place]) / 2
    return False


def _is_sampled(sample: Sample) -> bool:
    return any(value.cut for value in sample.inputs)


def _finding(call: Rerun, step: int, place: Place, fault: Deviation) -> Finding:
    subject = _subject(call, place) + ", in the sample taken," * _is_sampled(call.sample)
    is_grave = fault.error == math.inf
    finding = _about(
        *(call.sample, step, "wrong_result"),
        error=None if is_grave else fault.error,
        limit=fault.limit,
        factor=fault.factor,
        what=f"{subject} {fault.what}",
    )
    return dataclasses.replace(finding, kind="not_finite") if is_grave else finding


def _about(sample: Sample, step: int, kind: str, **values: Any) -> Finding:
    where = f"in {sample.where}, " if sample.where else ""
    call = f"{where}called on ({describe_arguments(sample)})"
    finding = Finding.of(kind, ("operator", step, sample.name), call=call, **values)
    finding = dataclasses.replace(finding, module=sample.where, operator=sample.name)
    return finding.because(cause("wrong_kernel", operator=sample.name, evidence=""))


def _subject(call: Rerun, place: Place) -> str:
    if call.product:
        return "the product of its factors"
    if place[0] == "result":
        return "its result" if len(call.sample.outputs) == 1 else f"its result {place[1]}"
    for name, argument in call.named.items():
        for index, own in enumerate(argument if isinstance(argument, list) else [argument]):
            if own is call.inputs[place[1]]:
                return f"`{name}[{index}]`" if isinstance(argument, list) else f"`{name}`"
    return f"its input {place[1]}"


def describe_arguments(sample: Sample) -> str:
    def describe(data: Any) -> str:
        if isinstance(data, list):
            is_long = len(data) > 4 and not isinstance(data[0], int)
            items = (
                [describe(data[0]), f"and {len(data) - 1} more"] if is_long else map(describe, data)
            )
            return f"[{', '.join(items)}]"
        if isinstance(data, dict):
            ((kind, value),) = data.items()
            return sample.inputs[value].describe() if kind == "tensor" else str(value)
        return f"{data:.6g}" if isinstance(data, float) else repr(data)

    named = (f"{key}={describe(value)}" for key, value in sample.kwargs.items())
    return ", ".join([*map(describe, sample.args), *named])
