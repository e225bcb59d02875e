"""Timing steps on the worker, where the control channel's delay does not count."""

from __future__ import annotations

import time
from typing import Any, Mapping

from truestep.worker.serve import Rank
from truestep.worker.session import Session


def time_steps(this: Rank, job: Mapping[str, Any], warmup: int, rounds: int) -> dict[str, Any]:
    """The seconds that one step took in each round, with the device synchronised."""
    this.compile_seconds = 0.0
    session = Session.prepare(this, job, observed=False)
    spec, workload = session.spec, session.context.workload
    steps = spec.device_iterations
    seconds = []
    with session.trainer() as trainer:
        for turn in range(warmup + rounds):
            batches = [workload.batch(spec, turn * steps + offset) for offset in range(steps)]
            trainer.synchronize()
            began = time.perf_counter()
            trainer.run(batches, lambda loss: None)
            trainer.synchronize()
            seconds.append((time.perf_counter() - began) / steps)
        return {
            "step_seconds": seconds[warmup:],
            "compile_seconds": this.compile_seconds,
            "peak_memory": trainer.peak_memory(),
        }
