"""The `stopwatch` fixture: steps timed on the worker, shown by pytest-benchmark."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any

from truestep.errors import Unsupported
from truestep.host.device import Device
from truestep.spec import RunSpec


@dataclass(frozen=True)
class Throughput:
    samples_per_second: float
    step_seconds: list[float]
    compile_seconds: float
    peak_memory: int | None
    """Bytes on the fullest device, where the target can tell."""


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

    def time(self, spec: RunSpec, *, warmup: int = 3, rounds: int = 20) -> Throughput:
        """Time `rounds` steps after `warmup` untimed ones. The slowest rank counts."""
        benchmark, backend = self._benchmark, self._device.backend
        if benchmark.disabled:
            raise Unsupported("benchmarks are disabled, and none passes unmeasured")
        ranks = self._device.request(spec, "timing:time_steps", warmup=warmup, rounds=rounds)
        seconds = [max(times) for times in zip(*(rank["step_seconds"] for rank in ranks))]
        throughput = Throughput(
            spec.global_batch / statistics.median(seconds),
            seconds,
            max(rank["compile_seconds"] for rank in ranks),
            max((rank["peak_memory"] for rank in ranks if rank["peak_memory"]), default=None),
        )
        benchmark.group = f"one training step on {backend.description}"
        benchmark.extra_info.update(
            backend=backend.name,
            hardware=backend.hardware,
            samples_per_second=throughput.samples_per_second,
            compile_seconds=throughput.compile_seconds,
            peak_memory=throughput.peak_memory,
        )
        remaining = iter(seconds)

        def replay_one_step() -> None:
            # --benchmark-cprofile calls once more, after the timed rounds.
            CLOCK.now += next(remaining, 0.0)

        benchmark.pedantic(replay_one_step, rounds=rounds)
        return throughput


CLOCK = ReplayClock()
