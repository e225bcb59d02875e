"""The verdict on calls that a compiler built: each is judged as a kernel's call is."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

from truestep.capture.tape.arguments import decode_argument
from truestep.capture.tape.samples import Sample, StoredCalls
from truestep.codec import decode
from truestep.engine.checks.kernels.built_script import forward_call
from truestep.engine.checks.kernels.derivatives import backward_operators, differentiated
from truestep.engine.checks.kernels.operators import describe_arguments, judge_calls
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers.snapshots import call_logs
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.operators import Tried, tally
from truestep.numerics import Numerics

_ALWAYS = ("aten.mul", "aten.expand")


def carriers(forward: Sample) -> set[str]:
    """The other operators by which a call's inputs reach it, and its results are read."""
    names = set(_ALWAYS)
    for value in filter(None, (*forward.inputs, *forward.outputs)):
        if value.type.is_complex:
            names |= {"aten.view_as_complex", "aten.view_as_real"}
        elif value.dtype != "float32":
            names.add("aten._to_copy")
    if any(not (v.type.is_floating_point or v.type.is_complex) for v in forward.inputs):
        names.add("aten.select")
    return names


def judge_builds(cpu: CpuModel, way: str, left_out: Sequence[Any] = ()) -> Verdict:
    """`left_out` has a `Tried` for each operator that no build would take."""
    trace = cpu.trace
    step = trace.steps[0].number
    verdict = judge_built(call_logs(trace.calls(step)), step, trace.numerics, way)
    rows = [decode(Tried, row) for row in left_out]
    verdict.tried = tally([*verdict.tried, *rows])
    for row in rows:
        verdict.operators_not_judged.setdefault(row.operator, row.reason)
    if not verdict.judged:
        why = next(iter(verdict.operators_not_judged.values()), "there was none to try")
        raise Unsupported(f"no operator could be judged, since {why}")
    return verdict


def judge_built(
    logs: Mapping[str, StoredCalls], step: int, numerics: Numerics, way: str
) -> Verdict:
    """A wrong operator gets one finding, and so does not make those that rest on it wrong."""
    judged = [
        _Judged(stored, sample, f"{log}#{number}", step, numerics)
        for log, stored in logs.items()
        for number, sample in enumerate(stored.samples.calls)
    ]
    faulty = [call for call in judged if call.verdict.findings]
    wrong = {call.name for call in faulty if not call.is_gradient}
    verdict, rows = Verdict(), []
    for call in judged:
        own = call.verdict
        if call in faulty and (others := sorted(call.rests_on & wrong)):
            why = f"its call rests on {others[0]}, which is wrong"
            own = Verdict(operators_not_judged={call.name: why})
            own.tried = [Tried(call.name, call.sample.dtype, "not_judged", reason=why)]
        elif any(finding.operator == call.name for finding in verdict.findings):
            own.findings = []
        rows += [dataclasses.replace(row, operator=call.name, way=way) for row in own.tried]
        verdict.absorb(
            dataclasses.replace(
                own,
                findings=[call.told(finding, way) for finding in own.findings],
                operators={call.name: count for count in own.operators.values()},
                operators_not_judged={call.name: why for why in own.operators_not_judged.values()},
                notes=[note.replace(call.sample.name, call.name) for note in own.notes],
                tried=[],
            )
        )
    verdict.tried = tally(rows)
    return verdict


class _Judged:
    """One call's verdict, and the operator that answers for it."""

    def __init__(
        self, stored: StoredCalls, sample: Sample, place: str, step: int, numerics: Numerics
    ) -> None:
        self.sample, self._place, self._forward = sample, place, forward_call(sample)
        alone = StoredCalls(dataclasses.replace(stored.samples, calls=(sample,)), stored.contents)
        self.verdict = judge_calls({place: alone}, step, numerics)
        self.name, self.is_gradient = self._forward.name, bool(differentiated(sample.operator))
        self.rests_on = carriers(self._forward)
        if self.name in _ALWAYS:  # each rests on the other
            self.rests_on = set()
        self.rests_on.discard(self.name)
        if self.is_gradient:
            inputs = [stored.tensor(value) for value in sample.inputs]
            args = decode_argument(sample.args, inputs.__getitem__)
            kwargs = {k: decode_argument(v, inputs.__getitem__) for k, v in sample.kwargs.items()}
            backward = backward_operators(sample.operator, args, kwargs)
            self.rests_on |= {self.name, *backward}
            self.name = next((name for name in backward if "backward" in name), self.name)

    def told(self, finding: Finding, way: str) -> Finding:
        what = finding.detail.partition(f"({describe_arguments(self.sample)})")[2].lstrip(": ")
        call = f"called on ({describe_arguments(self._forward)})"
        if self.is_gradient:
            call = f"in the backward pass of {self._forward.name}, {call}"
            what = self._of_a_gradient(what)
        sizes = "symbolic" if way == "symbolic" else "fixed"
        finding = dataclasses.replace(
            finding,
            tensor=self.name,
            operator=self.name,
            call=self._place,
            detail=f"built for {sizes} sizes, {call}: {what}",
        )
        if finding.cause != "wrong_kernel":
            return finding
        doubt = ", or else the gradients through which results are read are wrong"
        evidence = f" for {sizes} sizes" + doubt * (self.name in _ALWAYS)
        return finding.because(cause("wrong_build", operator=self.name, evidence=evidence))

    def _of_a_gradient(self, what: str) -> str:
        """The judge's words on a result, as words on the gradient that it is."""
        wanted = [own["tensor"] for own in self.sample.args[1]]
        for place, number in enumerate(wanted):
            subject = "its result " + f"{place} " * (len(wanted) > 1)
            if what.startswith(subject):
                return f"the gradient of its input {number} {what[len(subject) :]}"
        return what
