"""The `stopwatch` fixture: steps timed on the worker, shown by pytest-benchmark."""

from __future__ import annotations

import dataclasses
import statistics
from dataclasses import dataclass
from typing import Any

from truestep.errors import SetupError, Unsupported
from truestep.protocol.requests import TimeSteps
from truestep.results.storage.records import Speed, Sweep
from truestep.runs.judging.device import Device
from truestep.spec import RunSpec

_APART = ("startup_seconds", "data_seconds", "compile_seconds", "warmup_seconds")
_AXES = {
    "replicas": "replicas",
    "micro_batch": "batch",
    "precision": "precision",
    "recompute": "recompute",
    "workload": "size",
}


@dataclass(frozen=True)
class Throughput:
    """The speed and memory of a timed spec.

    Rates come from the median step. With several ranks, the slowest and the fullest count.
    """

    samples_per_second: float
    tokens_per_second: float | None
    """The rate of tokens without padding; None for a model that takes no `input_ids`."""
    spread: float
    """Half the interquartile range of the step times, over their median."""
    step_seconds: float
    rounds: int
    peak_memory: int | None
    memory_of: str
    """Whose memory it is: `device`, or `host` where the worker's own CPU does the arithmetic."""
    startup_seconds: float
    """The time to build the model and the trainer, less compiling."""
    data_seconds: float
    """The time to make one step's batch, which is done before the clock starts."""
    compile_seconds: float
    warmup_seconds: float
    valid: bool = True
    invalid_because: str | None = None
    sweep: Sweep | None = None
    """The setting in which this benchmark differs from its baseline, and the ratios to that."""


class ReplayClock:
    """pytest-benchmark's timer for our cases. It moves only by what the worker measured."""

    __name__ = "worker_clock"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


class Stopwatch:
    def __init__(self, device: Device, benchmark: Any) -> None:
        self._device, self._benchmark = device, benchmark
        self.was_started = False

    def time(
        self,
        spec: RunSpec,
        *,
        warmup: int = 3,
        rounds: int = 20,
        baseline: RunSpec | None = None,
        judged_as: RunSpec | None = None,
    ) -> Throughput:
        """Time `rounds` steps after `warmup` untimed ones, once to a test.

        `baseline` is timed too, for the ratios. The figure is invalid unless `judged_as`, by
        default `spec` itself, trains as the CPU does; give a small model for a large one.
        A difference that is no known failure also fails the test.
        """
        benchmark, device = self._benchmark, self._device
        self.was_started = True
        if benchmark.disabled:
            raise Unsupported("benchmarks are disabled, and none passes unmeasured")
        if rounds < 2 or warmup < 0 or device.throughput:
            raise SetupError("time one spec to a test, with rounds of 2 or more; parametrize it")
        base = baseline and self._measure(baseline, warmup, rounds)[0]
        throughput, seconds = self._measure(spec, warmup, rounds)
        try:
            fault, flaw = device.checked_difference(judged_as or spec), "it trains wrongly"
            differs = fault is not None
        except Unsupported as reason:
            differs, flaw = False, "it could not be checked"
            fault = f"its training could not be checked against the CPU: {reason}"
        throughput = dataclasses.replace(
            throughput,
            valid=fault is None,
            invalid_because=fault,
            sweep=_sweep(spec, baseline, throughput, base) if baseline and base else None,
        )
        backend = device.backend
        benchmark.group = f"one training step on {backend.description}"
        benchmark.group += f"; INVALID, since {flaw}" if fault else ""
        figures = dataclasses.asdict(throughput)
        figures.update(backend=backend.name, hardware=backend.hardware)
        benchmark.extra_info.update(figures)
        device.throughput = Speed(**figures)
        remaining = iter(seconds)

        def replay_one_step() -> None:
            # --benchmark-cprofile calls once more, after the timed rounds.
            CLOCK.now += next(remaining, 0.0)

        benchmark.pedantic(replay_one_step, rounds=rounds)
        device.profile(spec)
        if differs:
            device.fail_on_difference(judged_as or spec)
        return throughput

    def _measure(self, spec: RunSpec, warmup: int, rounds: int) -> tuple[Throughput, list[float]]:
        backend = self._device.backend
        on_host = not backend.hardware or backend.name == "cpu"
        ranks = self._device.ask(spec, TimeSteps(warmup, rounds, on_host))
        seconds = [max(times) for times in zip(*(rank.step_seconds for rank in ranks))]
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        tokens = ranks[0].tokens
        throughput = Throughput(
            samples_per_second=spec.global_batch / median,
            tokens_per_second=tokens and tokens / median,
            spread=(high - low) / 2 / median,
            step_seconds=median,
            rounds=rounds,
            peak_memory=max((r.peak_memory for r in ranks if r.peak_memory), default=None),
            memory_of=ranks[0].memory_of,
            **{name: max(getattr(rank, name) for rank in ranks) for name in _APART},
        )
        return throughput, seconds


def _sweep(spec: RunSpec, baseline: RunSpec, ours: Throughput, base: Throughput) -> Sweep:
    differing = [name for name, value in vars(spec).items() if value != getattr(baseline, name)]
    field = next((name for name in (*_AXES, *differing) if name in differing), "workload")
    value = getattr(spec, field)
    memory = ours.peak_memory and base.peak_memory and ours.peak_memory / base.peak_memory
    return {
        "axis": _AXES.get(field, field),
        "value": ("on" if value else "off") if isinstance(value, bool) else str(value),
        "speed": ours.samples_per_second / base.samples_per_second,
        "memory": memory or None,
    }


CLOCK = ReplayClock()
