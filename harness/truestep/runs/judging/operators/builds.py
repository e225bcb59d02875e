"""Sending many operators through a compiler, so that one that fails costs only itself."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.codec import encode
from truestep.errors import Unsupported, WorkerError
from truestep.findings.operators import Tried
from truestep.protocol.builds import Build, Built, ChooseCalls, Chosen
from truestep.runs.judging.device import device_of
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.trace import Trace, TraceFile

__tracebackhide__ = True

_WORKLOAD = WorkloadInfo(
    "operator_calls", "many operator calls", "truestep.worker.builds.model:OperatorCalls"
)
_REFUSED = re.compile(r"\bcall_(\d+) raised «(.*?)»")
"""From the model's own error, which reaches here as text from whatever process traced it."""
_TYPES = {"bf16": "bfloat16", "fp16": "float16"}
_REVEALING_RATE = 2.0**60
"""A step of this rate leaves nothing of the old weight, so it shows each bit of a gradient."""
_MOST_CALLS = {True: 128, False: 32}
"""In one build, by whether the target's builds take minutes however small they are."""
_MOST_BLIND_FAILURES = {"quick": 24, "full": 240}
"""Each halving of a build whose error names no operator is one."""


def assert_built_operators_match(trace: Trace, symbolic: bool = False) -> None:
    """Each operator that the target's compiler builds gives the right results and gradients.

    `trace` is a run under plain SGD, whose settings the builds take over.
    """
    device, way = device_of(trace), "symbolic" if symbolic else "compiled"
    config = device.config
    narrow = [name for feature, name in _TYPES.items() if config.has(feature)]
    is_full, plan = device.level == "full", device.workdir.made("plans")
    types = ("float32", "complex64", *narrow * is_full)
    only_common = config.slow_compiler and not is_full
    each = 4 if is_full else 1 if only_common else 2
    each = -(-each // 2) if symbolic else each  # which take several times as long to trace
    examples = device.operator_examples()
    choice = device.referee.ask(ChooseCalls(examples, plan, types, each, is_full, only_common))
    folder = device.workdir.new("traces")
    shutil.copytree(trace.folder, folder)
    logs = (folder / f"calls{trace.steps[0].number}.build{n}" for n in itertools.count())

    def build(calls: Sequence[Chosen]) -> Built:
        spec, workload = spec_and_workload(trace.spec, plan, calls, way, config.has("gradients"))
        device.add_workload(workload)
        graphs = set(device.graphs)
        try:
            replies = device.ask(spec, Build(plan, next(logs), way))
        except WorkerError as error:  # a crash or a hang, after which there is a new worker
            replies = [Built(str(error).partition("\n")[0], str(error))]
        if failed := [reply for reply in replies if reply.error]:
            device.graphs &= graphs
        return (failed or replies)[0]

    builder = Builder(build, _MOST_BLIND_FAILURES[device.level])
    for calls in _batches(choice.calls, _MOST_CALLS[device.compiles_slowly]):
        builder.take(calls)
    shutil.rmtree(plan)
    rows = [dataclasses.replace(row, way=way) for row in (*choice.left_out, *builder.left_out)]
    logged = device.hold(device.store(TraceFile.read(folder), folder))
    device.judge("", "built_operators", logged, way=way, left_out=list(map(encode, rows)))


def spec_and_workload(
    spec: RunSpec, plan: Path, calls: Sequence[Chosen], way: str, shows_gradients: bool
) -> tuple[RunSpec, WorkloadInfo]:
    """What a trainer gets for one build."""
    arguments = json.dumps({"folder": str(plan), "numbers": [call.number for call in calls]})
    spec = spec.replace(workload=_WORKLOAD.name, lr=None if shows_gradients else _REVEALING_RATE)
    # A stack may keep one graph for each spec.
    spec = spec.with_variant("calls", hashlib.sha256(arguments.encode()).hexdigest()[:12])
    spec = spec.with_variant("sizes", "symbolic" if way == "symbolic" else "fixed")
    return spec, dataclasses.replace(_WORKLOAD, arguments=arguments)


def _batches(calls: Sequence[Chosen], most: int) -> list[Sequence[Chosen]]:
    """Builds of like size. Some stacks refuse any model with an empty tensor, so those go last."""
    batches: list[Sequence[Chosen]] = []
    for are_empty in False, True:
        own = [call for call in calls if call.is_empty == are_empty]
        count = -(-len(own) // most)
        batches += [own[n * len(own) // count : (n + 1) * len(own) // count] for n in range(count)]
    return batches


class Builder:
    """Builds calls, and after a failure all but those at fault."""

    def __init__(self, build: Callable[[Sequence[Chosen]], Built], most_failures: int) -> None:
        self._build, self._failures_left = build, most_failures
        self._can_build = False
        self.left_out: list[Tried] = []

    def take(self, calls: Sequence[Chosen]) -> None:
        while calls and (built := self._build(calls)).error:
            if blamed := _blamed(calls, built):
                for call in blamed:
                    self._leave([call], "refused", f"the compiler refused it ({blamed[call]})")
                calls = [call for call in calls if call not in blamed]
                continue
            self._require_a_build()
            operators = list(dict.fromkeys(call.operator for call in calls))
            if len(calls) == 1:
                return self._leave(calls, "refused", f"the compiler refused it ({built.error})")
            if len(operators) == 1:  # it may take the operator with other arguments
                self.take(calls[:1])
                calls = calls[1:]
                continue
            if not self._failures_left:
                why = f"its build failed ({built.error}), and too many had to split it further"
                return self._leave(calls, "not_judged", why)
            self._failures_left -= 1
            first = _suspects(calls, built) or operators[: len(operators) // 2]
            self.take([call for call in calls if call.operator in first])
            calls = [call for call in calls if call.operator not in first]
        self._can_build |= bool(calls)
        return None

    def _require_a_build(self) -> None:
        """End the case if not even the model without calls builds."""
        if not self._can_build and (error := self._build([]).error):
            raise Unsupported(f"it cannot train the model that carries the calls ({error})")
        self._can_build = True

    def _leave(self, calls: Sequence[Chosen], status: str, why: str) -> None:
        self.left_out += [Tried(call.operator, call.dtype, status, reason=why) for call in calls]


def _blamed(calls: Sequence[Chosen], built: Built) -> dict[Chosen, str]:
    """The calls that a failure is known to come from, each with its error."""
    errors = {int(number): why for number, why in _REFUSED.findall(built.traceback)}
    if not errors and len(seen := set(re.findall(r"\bcall_(\d+)\b", built.traceback))) == 1:
        errors = {int(*seen): built.error}
    if blamed := {call: errors[call.number] for call in calls if call.number in errors}:
        return blamed
    # A plugin's `Unsupported` is its word on what the stack lacks.
    last = built.traceback.rpartition("truestep.errors.Unsupported: ")
    lacking = _named_in(last[2]) if last[1] else set()
    return {
        call: f"it has no {own[0]}, which carries the call" if own else "it has no such operator"
        for call in calls
        if (own := sorted(lacking & {*call.uses})) or call.operator.rstrip("_") in lacking
    }


def _suspects(calls: Sequence[Chosen], built: Built) -> set[str]:
    """The operators that the error mentions, which are worth a build of their own."""
    operators = {call.operator for call in calls}
    named = _named_in(built.error) & operators
    return named if named != operators else set()


def _named_in(text: str) -> set[str]:
    return {f"aten.{name}" for name in re.findall(r"\baten(?:\.|::)(\w+)", text)}
