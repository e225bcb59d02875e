"""Measuring the time and memory of steps on the worker, where the channel adds no delay."""

from __future__ import annotations

import dataclasses
import gc
import time

from truestep.errors import SetupError
from truestep.protocol.messages import Job
from truestep.protocol.requests import (
    Done,
    Leak,
    MemoryUse,
    Profile,
    ReadMemory,
    TimeSteps,
    Timings,
)
from truestep.trainer import Batch, Trainer
from truestep.worker.host.machine import HostMemory
from truestep.worker.host.memory import Keepers, in_use
from truestep.worker.rank import Rank
from truestep.worker.session import PreparedModel

_PROFILED_ROUNDS = 3
_ABOUT_MEMORY = ("memory_in_use", "trips_to_host")


def time_steps(this: Rank, job: Job, request: TimeSteps) -> Timings:
    warmup, rounds = request.warmup, request.rounds
    this.compile_seconds = 0.0
    host_memory, began = HostMemory(), time.perf_counter()
    session = PreparedModel.prepare(this, job, observed=False)
    session.context = dataclasses.replace(session.context, timed=True)
    with session.trainer() as trainer:
        trainer.synchronize()
        built, compiled = time.perf_counter(), this.compile_seconds
        batches = _batches(session, warmup + rounds)
        loaded = time.perf_counter()
        seconds = list(trainer.time_calls(batches))
        if len(seconds) != warmup + rounds:
            raise SetupError(
                f"Trainer.time_calls gave {len(seconds)} times for {warmup + rounds} calls; "
                "give one for every spec.device_iterations batches"
            )
        untimed = time.perf_counter() - loaded - sum(seconds[warmup:])
        memory, memory_of = trainer.peak_memory(), "device"
        if (
            memory is None and request.on_host
        ):  # in one more call, since watching would slow the others
            last = batches[-session.spec.device_iterations :]
            memory = host_memory.peak_during(lambda: trainer.run(last, lambda loss: None))
            memory_of = "host"
        return Timings(
            step_seconds=tuple(call / session.spec.device_iterations for call in seconds[warmup:]),
            tokens=_tokens(batches[-rounds * session.spec.device_iterations :]),
            startup_seconds=built - began - compiled,
            data_seconds=(loaded - built) / len(batches),
            compile_seconds=this.compile_seconds,
            warmup_seconds=max(0.0, untimed - (this.compile_seconds - compiled)),
            peak_memory=None if memory is None else int(memory),
            memory_of=memory_of,
        )


def profile(this: Rank, job: Job, request: Profile) -> Done:
    """Profile a few steps in a run of their own, since a profiler slows down what it watches."""
    session = PreparedModel.prepare(this, job, observed=False)
    session.context = dataclasses.replace(session.context, profile=request.folder, timed=True)
    batches, steps = _batches(session, 1 + _PROFILED_ROUNDS), session.spec.device_iterations
    with session.trainer() as trainer:
        trainer.run(batches[:steps], lambda loss: None)
        with trainer.profiling(request.folder):
            trainer.run(batches[steps:], lambda loss: None)
            trainer.synchronize()
    return Done()


def read_memory(this: Rank, job: Job, request: ReadMemory) -> MemoryUse:
    gc.collect()
    gc.freeze()  # each reading needs a collection, which would walk all that was ever imported
    session = PreparedModel.prepare(this, job, observed=False)
    if all(
        getattr(session.trainer_class, name) is getattr(Trainer, name) for name in _ABOUT_MEMORY
    ):
        return MemoryUse(())  # without building a graph in vain
    size = session.spec.device_iterations
    last = -(-max(request.steps) // size)
    batches = _batches(session, last + 1)
    calls = [batches[start : start + size] for start in range(0, len(batches), size)]
    with session.trainer() as trainer:
        readings, done = [], 0
        for step in request.steps if trainer.memory_in_use() is not None else ():
            while done * size < step:
                trainer.run(calls[done], lambda loss: None)
                done += 1
            gc.collect()  # what only waits for the collector is no leak
            readings.append(in_use(trainer))
        leaks: tuple[Leak, ...] = ()
        if request.finds_leaks:
            with Keepers(lambda: in_use(trainer)) as keepers:
                trainer.run(calls[last], lambda loss: None)
            leaks = keepers.leaks(size)
        trips = trainer.trips_to_host(calls[last]) if request.counts_trips else None
        counts = trips and {str(name): -(-int(count) // size) for name, count in trips.items()}
        return MemoryUse(tuple(readings), leaks, counts)


def _batches(session: PreparedModel, calls: int) -> list[Batch]:
    spec, workload = session.spec.replace(one_shape=True), session.context.workload
    return [workload.batch(spec, index) for index in range(calls * spec.device_iterations)]


def _tokens(batches: list[Batch]) -> float | None:
    """The mean number of tokens in a step, without padding."""
    if "input_ids" not in batches[0].inputs:
        return None
    counts = [
        int(inputs["attention_mask"].sum())
        if "attention_mask" in inputs
        else inputs["input_ids"].numel()
        for inputs in (batch.inputs for batch in batches)
    ]
    return sum(counts) / len(counts)
