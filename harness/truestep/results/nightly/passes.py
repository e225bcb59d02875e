"""The pytest runs of one night: conformance, then benchmarks, then odd figures again."""

from __future__ import annotations

import contextlib
import itertools
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace

import truestep
from truestep.errors import SetupError
from truestep.results.nightly.detect import Reading
from truestep.results.nightly.output import say
from truestep.results.nightly.trends import Line, memory_as_speed
from truestep.results.report.gaps import merged
from truestep.results.storage.history import Series
from truestep.results.storage.records import RunRecord, Speed, mark_invalid, now
from truestep.results.storage.results import read_run

# pytest-benchmark times nothing under xdist, which the user's own configuration may ask for.
_ALONE = ("--benchmark-only", "-n", "0")


class Passes:
    """Runs pytest, and gathers the night in `run`."""

    def __init__(self, arguments: Sequence[str], scratch: Path) -> None:
        self._arguments = arguments
        self._files = (scratch / f"{number}.json" for number in itertools.count())
        self._child: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._signal = signal.SIGINT
        self.run = RunRecord(truestep=truestep.__version__, started=now(), targets=[], cases=[])

    @contextlib.contextmanager
    def stopping_gently(self) -> Iterator[None]:
        """Let a time limit, a hang-up or Ctrl-C end the pass, and record the night as broken."""

        def stop(number: int, frame: object) -> None:
            if not self._is_stopped:
                self._is_stopped, self._signal = True, signal.Signals(number)
                self._broke(f"the night was stopped by {self._signal.name}")
                # Ctrl-C reaches pytest from the terminal, and a second would cut its cleanup short.
                # The others may come twice without harm.
                if self._child and number != signal.SIGINT:
                    self._child.send_signal(number)

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def conformance(self, processes: str) -> None:
        self._main_pass("conformance", ["--benchmark-skip", "-n", processes])

    def benchmarks(self, extra: Sequence[str]) -> None:
        self._main_pass("benchmarks", [*_ALONE, *extra])

    def measure_again(self, lines: Mapping[Series, Line]) -> None:
        """Measure each odd figure in fresh workers until it is confirmed or dismissed."""
        targets = self.run.targets_by_name()
        doubts: list[_Doubt] = []
        for case in self.run.cases:
            series = Series.of(case.id, targets[case.target])
            if (speed := case.valid_speed) and (line := lines.get(series)):
                doubts += _doubts(series, speed, line)
        while doubts and not self._is_stopped:
            chosen = list(dict.fromkeys(f"--truestep-case={doubt.series.id}" for doubt in doubts))
            title = f"measuring {len(chosen)} again in fresh workers"
            _, results = self._pytest(title, [*_ALONE, "--truestep-fresh-workers", *chosen])
            speeds = _speeds(results) if results else {}
            # What cannot be measured again is not confirmed.
            doubts = [d for d in doubts if d.series in speeds and d.remains(speeds[d.series])]

    def _main_pass(self, title: str, extra: Sequence[str]) -> None:
        if self._is_stopped:
            return
        status, results = self._pytest(title, extra)
        is_first = not (self.run.cases or self.run.problems)
        if status == pytest.ExitCode.USAGE_ERROR and is_first:
            raise SetupError("pytest refused the options, as it says above; no night was recorded")
        if results:
            self._absorb(title, results)
        if status == pytest.ExitCode.NO_TESTS_COLLECTED or self._is_stopped:
            return
        if status not in (0, 1) or not results or not results.complete:
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            self._broke(f"pytest stopped early in the {title} pass, with {how}; see its output")
        elif status and not _explains_failure(results):
            self._broke(f"the {title} pass failed outside truestep's cases; see pytest's output")

    def _absorb(self, title: str, results: RunRecord) -> None:
        run = self.run
        run.level, run.seed = results.level, results.seed
        run.gaps = merged(run, results)
        run.judged = tuple(sorted({*run.judged, *results.judged} - {gap.name for gap in run.gaps}))
        run.narrowed = tuple(means for means in results.narrowed if "--benchmark" not in means)
        targets = run.targets_by_name()
        for target in results.targets:
            name, known = target.name, targets.get(target.name)
            if known is None:
                targets[name] = target
            elif target.backend or not known.backend:
                # The benchmarks' record wins, so that no figure is put down to another machine.
                notes = tuple(dict.fromkeys((*known.notes, *target.notes)))
                targets[name] = replace(target, notes=notes, builds=known.builds + target.builds)
            if known and known.backend not in (None, targets[name].backend):
                self._broke(f"{name} ran on {known.backend}, but its {title} on another backend")
                run.cases = [case for case in run.cases if case.target != name]
                run.operators.pop(name, None)
        run.targets = list(targets.values())
        run.operators = results.operators | run.operators
        run.scripts = list({own.label: own for own in (*run.scripts, *results.scripts)}.values())
        cases = {case.id: case for case in (*run.cases, *results.cases)}
        run.cases = [cases[name] for name in sorted(cases)]
        mark_invalid(run.cases)

    def _broke(self, problem: str) -> None:
        self.run.problems.append(problem)
        self.run.complete = False

    def _pytest(self, title: str, extra: Sequence[str]) -> tuple[int, RunRecord | None]:
        say(f"\ntruestep nightly: {title}")
        file = next(self._files)
        own = [f"--truestep-json={file}", "--truestep-html=", *extra]
        command = [sys.executable, "-m", "truestep", "run", *self._arguments, *own]
        with subprocess.Popen(command) as self._child:
            if self._is_stopped:  # while it was being started
                self._child.send_signal(self._signal)
            status = self._child.wait()
        try:
            return status, read_run(file) if file.exists() else None
        except SetupError as error:
            self._broke(f"the results of {title} cannot be read: {error}")
            return status, None


def _explains_failure(results: RunRecord) -> bool:
    has_failure = any(case.outcome in ("failed", "error") for case in results.cases)
    return has_failure or bool(results.shortfalls())


def _speeds(results: RunRecord) -> dict[Series, Speed]:
    targets = results.targets_by_name()
    return {
        Series.of(case.id, targets[case.target]): speed
        for case in results.cases
        if (speed := case.valid_speed)
    }


class _Doubt(NamedTuple):
    """An odd figure of tonight: a speed, or with `is_memory` a peak of memory."""

    series: Series
    speed: Speed
    reading: Reading
    is_memory: bool

    def remains(self, new: Speed) -> bool:
        """Store a further measurement, and say whether another is needed."""
        speed = self.speed
        if not self.is_memory:
            speed.again = [*(speed.again or ()), new.samples_per_second]
            verdict = self.reading.confirms(speed.samples_per_second, speed.again)
            speed.confirmed = bool(verdict)
        elif new.peak_memory:
            speed.memory_again = [*(speed.memory_again or ()), new.peak_memory]
            inverse = memory_as_speed(speed)
            verdict = self.reading.confirms(inverse.samples_per_second, inverse.again or ())
            speed.memory_confirmed = bool(verdict)
        else:
            verdict = False
        return verdict is None


def _doubts(series: Series, speed: Speed, line: Line) -> Iterator[_Doubt]:
    if line.reading and line.reading.is_odd(speed.samples_per_second):
        speed.again, speed.confirmed = [], False
        yield _Doubt(series, speed, line.reading, is_memory=False)
    # A fresh worker imports as it trains, so its peak on the host says nothing of a warm one's.
    is_devices = speed.memory_of != "host"
    reading = line.memory.reading if is_devices and line.memory else None
    if reading and speed.peak_memory and reading.is_odd(1 / speed.peak_memory):
        speed.memory_again, speed.memory_confirmed = [], False
        yield _Doubt(series, speed, reading, is_memory=True)
