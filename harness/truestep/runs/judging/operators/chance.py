"""The checks of what is left to chance: random numbers, and results that are seldom wrong."""

from __future__ import annotations

import collections
import dataclasses
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Verdict, in_order
from truestep.findings.recurrence import Recurrence
from truestep.protocol.chance import SoakCalls, Soaked, SoakSteps
from truestep.protocol.messages import JobRequest
from truestep.protocol.requests import Plan
from truestep.runs.judging import kernels
from truestep.runs.judging.device import Device
from truestep.runs.judging.judge import Mismatch, comparison
from truestep.runs.judging.repeats import is_steady
from truestep.runs.running.client import merged
from truestep.spec import RunSpec
from truestep.trace import Trace

__tracebackhide__ = True

_FIRST_COUNT, _MOST_COUNT = 3, 5000
_MOST_ROUND_SECONDS = 60.0
_EXPECTED = -math.log(0.05)
"""A fault is seen with a chance of 95% in a soak that should meet it this many times."""


def assert_draws_are_random(device: Device, spec: RunSpec) -> None:
    """Each random operator follows its law, and its draws are independent and follow the seed."""
    device.require_operators()
    if device.train(spec, steps=1).compiled:
        raise Unsupported(kernels.COMPILES)
    device.judge("", "draws", device.record(spec, Plan(1, observe=False, draws=True)))


def assert_repeats_agree(device: Device, spec: RunSpec, seconds: float) -> None:
    """Repeat the calls of a step, and then a whole step, for about this long in all.

    It fails on a result that is wrong where other tries are not. A steady fault is left to the
    other checks.
    """
    device.used.add("soak")
    spec = spec.replace(device_iterations=1)
    still = spec.revealing_gradients()
    trace = device.train(still, steps=1)
    shows_calls = device.shows_calls and not trace.compiled
    seconds -= _soak_calls(device, spec, seconds / 2) if shows_calls else 0
    # A rate of zero keeps the weights in place, but shows no gradient and holds no buffer.
    reloads = not device.config.has("gradients") or "buffers" in trace.workload.traits
    soak = _Soak(device, still if reloads else still.replace(lr=0.0), "gradients", "steps")
    end = time.monotonic() + seconds
    try:
        soak.run(seconds, lambda folder, count: SoakSteps(folder, count, reloads))
    except Mismatch:
        if shows_calls:  # the time that is left may yet name the operator
            _soak_calls(device, spec, end - time.monotonic(), is_noted=False)
        raise
    soak.note(f"{soak.tries['']:,} repeats of one step", soak.tries[""], "steps")


def _soak_calls(device: Device, spec: RunSpec, seconds: float, is_noted: bool = True) -> float:
    """Return the seconds that it took."""
    soak, began = _Soak(device, spec, "operators", "calls"), time.monotonic()
    try:
        soak.run(seconds, lambda folder, count: SoakCalls(folder, count, 2 * soak.rounds))
    except WorkerError as error:
        if not error.exception:
            raise
        first = str(error).partition("\n")[0]
        device.notes.append(f"the calls of {spec.label} cannot be repeated one by one: {first}")
    if is_noted and (least := min(soak.tries.values(), default=0)):
        calls, operators = soak.tries.total(), len(soak.tries)
        soak.note(f"{calls:,} calls of {operators} operators", least, "calls of an operator")
    return min(seconds, time.monotonic() - began)


class _Soak:
    """Repeats in rounds. All ranks must make as many, so each round's count is set beforehand."""

    def __init__(self, device: Device, spec: RunSpec, check: str, unit: str) -> None:
        self._device, self._spec, self._check, self._unit = device, spec, check, unit
        self.tries: collections.Counter[str] = collections.Counter()
        self._outliers, self._differing, self.rounds = self.tries.copy(), 0, 0

    def run(self, seconds: float, request: Callable[[Path, int], JobRequest[Soaked]]) -> None:
        count, end = _FIRST_COUNT, math.inf
        longest = min(_MOST_ROUND_SECONDS, self._device.timeout / 4)
        while count >= _FIRST_COUNT:
            folder = self._device.workdir.made("traces")
            ranks = self._device.ask(self._spec, request(folder, count))
            took = max(rank.seconds for rank in ranks)
            end = min(end, time.monotonic() + seconds - took)  # the first build is not counted
            self._judge(ranks, folder)
            fitting = min(end - time.monotonic(), longest) / max(took, 1e-6) * (count - 1)
            # A few repeats give a poor pace, and a fault that is common needs few.
            count = int(min(fitting, 30 * count, _MOST_COUNT))

    def note(self, made: str, tries: int, unit: str) -> None:
        varied = f"; {self._differing:,} varied, and none was found wrong" * bool(self._differing)
        self._device.notes.append(
            f"the soak of {self._spec.workload} in {self._spec.precision} on {self._device.name} "
            f"made {made}, enough to see a fault in 1 of {max(1, int(tries / _EXPECTED)):,} "
            f"{unit}{varied}"
        )

    def _judge(self, ranks: Sequence[Soaked], folder: Path) -> None:
        self.rounds += 1
        # The ranks of a step share one result, and each rank's calls are its own.
        counted = ranks if self._unit == "calls" else ranks[:1]
        for rank in counted:
            self.tries.update(rank.tries)
            self._outliers.update(rank.outliers)
        if differing := sum(sum(rank.differing.values()) for rank in counted):
            self._differing += differing
            record = merged([rank.record for rank in ranks])
            kept = tuple(step for step in record.steps if step.after or self._unit == "calls")
            trace = self._device.store(dataclasses.replace(record, steps=kept), folder)
            for alone, verdict in self._seldom_wrong(trace):
                name = in_order(verdict.findings)[0].operator
                seen = Recurrence(False, self.tries[name], self._outliers[name] or 1, self._unit)
                self._device.hold(trace)
                self._device.referee.report_rare(self._check, alone, verdict, seen)
        if folder not in self._device.traces:
            shutil.rmtree(folder)

    def _seldom_wrong(self, trace: Trace) -> Iterator[tuple[Trace, Verdict]]:
        """Each kept result that has faults which another lacks, with those faults."""
        results = [trace.only([step.number]) for step in trace.steps]
        if len(results) < 2:
            return
        try:
            verdicts = [self._device.referee.ask(comparison(self._check, own)) for own in results]
        except Unsupported as reason:
            if self._unit == "steps":
                raise Unsupported(f"its steps vary, and cannot be judged: {reason}") from None
            return
        for own, verdict in zip(results, verdicts):
            rare = [f for f in verdict.findings if not all(is_steady(f, v) for v in verdicts)]
            if rare:
                yield own, dataclasses.replace(verdict, findings=rare)
