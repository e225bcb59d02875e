"""The verdict on calls that a compiler built: each is judged as a kernel's call is."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator, Mapping, Sequence, cast

from truestep.capture.tape.arguments import decode_argument, operator_named
from truestep.capture.tape.samples import Sample, Samples, StoredCalls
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

_ALWAYS, _CAST, _ROW = ("aten.mul", "aten.expand"), "aten._to_copy", "aten.select"
_COMPLEX = ("aten.view_as_complex", "aten.view_as_real")


def carriers(forward: Sample) -> set[str]:
    """The other operators by which a call's inputs reach it, and its results are read."""
    names = set(_ALWAYS)
    for value in filter(None, (*forward.inputs, *forward.outputs)):
        if value.type.is_complex:
            names.update(_COMPLEX)
        elif value.dtype != "float32":
            names.add(_CAST)
    if any(not (v.type.is_floating_point or v.type.is_complex) for v in forward.inputs):
        names.add(_ROW)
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
    """A wrong operator gets one finding for each cause, and those that rest on it get none."""
    judged = [
        _Judged(stored, sample, f"{log}#{number}", step, numerics)
        for log, stored in logs.items()
        for number, sample in enumerate(stored.samples.calls)
    ]
    faulty = [call for call in judged if call.verdict.findings]
    wrong = {call.name for call in faulty if not call.is_gradient}
    verdict, rows = Verdict(), []
    for before, call in zip([*judged[:1], *judged], judged):
        own, others = call.verdict, sorted(call.rests_on & wrong)
        if call.is_gradient and before in faulty:  # which is its forward call
            others.append(before.name)
        if call in faulty and others:
            why = f"its call rests on {others[0]}, which is wrong"
            own = Verdict(operators_not_judged={call.name: why})
            own.tried = [Tried(call.name, call.sample.dtype, "not_judged", reason=why)]
        named = {(finding.operator, finding.cause) for finding in verdict.findings}
        told = (call.told(finding, way) for finding in own.findings)
        rows += [dataclasses.replace(row, operator=call.name, way=way) for row in own.tried]
        verdict.absorb(
            dataclasses.replace(
                own,
                findings=[f for f in told if (f.operator, f.cause) not in named],
                operators={call.name: 1} if own.operators else {},
                operators_not_judged=dict(zip([call.name], own.operators_not_judged.values())),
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
        self._contents, self._step, self._numerics = stored.contents, step, numerics
        self.verdict = self._judge(sample)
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
            self.rests_on.update(backward)
            self.name = next((name for name in backward if "backward" in name), self.name)
        if self.name in (*_ALWAYS, *_COMPLEX, _CAST, _ROW):  # or two might excuse each other
            self.rests_on = set() if self.name in _ALWAYS else set(_ALWAYS)
        self.rests_on.discard(self.name)

    def _judge(self, sample: Sample) -> Verdict:
        alone = StoredCalls(Samples((sample,)), self._contents)
        return judge_calls({self._place: alone}, self._step, self._numerics)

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
            module="",
            detail=f"built for {sizes} sizes, {call}: {what}",
        )
        if finding.cause != "wrong_kernel":
            return finding
        for setting, other in self._with_other_settings():
            if (verdict := self._judge(other)).judged and not verdict.findings:
                return finding.because(cause("other_setting", operator=self.name, setting=setting))
        doubt = ", or else the gradients through which results are read are wrong"
        evidence = f" for {sizes} sizes" + doubt * (self.name in _ALWAYS)
        return finding.because(cause("wrong_build", operator=self.name, evidence=evidence))

    def _with_other_settings(self) -> Iterator[tuple[str, Sample]]:
        """The call with one argument at its default, or with GELU's other form."""
        sample, schema = self.sample, operator_named(self._forward.operator)._schema
        for place, argument in enumerate(schema.arguments, 2 * self.is_gradient):
            args, kwargs = list(sample.args), dict(sample.kwargs)
            given, key = (args, place) if place < len(args) else (kwargs, argument.name)
            usual = argument.default_value
            own = cast(Any, given)[key] if given is args or key in kwargs else usual
            other = "tanh" if (argument.name, own) == ("approximate", "none") else usual
            if argument.has_default_value() and own != other and not isinstance(own, dict):
                cast(Any, given)[key] = other
                setting = f"{argument.name}={other!r}"
                yield setting, dataclasses.replace(sample, args=args, kwargs=kwargs)

    def _of_a_gradient(self, what: str) -> str:
        """The judge's words on a result, as words on the gradient that it is."""
        wanted = [own["tensor"] for own in self.sample.args[1]]
        for place, number in enumerate(wanted):
            subject = "its result " + f"{place} " * (len(wanted) > 1)
            if what.startswith(subject):
                return f"the gradient of its input {number} {what[len(subject) :]}"
        return what
