"""Loads and saves that may well fail. A failure is an answer here, and the worker lives on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy
import torch

from truestep.codec import encode
from truestep.protocol.channel import Channel, pause
from truestep.protocol.messages import Job
from truestep.protocol.requests import Attempt, Plan, Resume, TryLoad, TrySave
from truestep.trainer import Context
from truestep.worker.rank import Rank
from truestep.worker.record import recording

_PATIENCE_SECONDS = 3


def try_load(this: Rank, job: Job, request: TryLoad) -> Attempt:
    with recording(this, job, Plan(weights_only=request.weights_only), request.folder) as recorder:
        recorder.snapshot("built")
        # A load that restores neither must leave them the same each time.
        random.seed(recorder.context.seed)
        numpy.random.seed(recorder.context.seed % 2**32)

        def load() -> None:
            root = request.latest_under
            recorder.load(recorder.trainer.checkpoints(root)[-1] if root else request.path)

        _, raised = _together(recorder.context, "load", load)
        if not raised:  # a stack that reads lazily meets the damage only now
            read = functools.partial(recorder.snapshot, "loaded")
            recorder.start, raised = _together(recorder.context, "read", read)
        if raised:
            return Attempt(raised)
        record, generators = recorder.finish(), _generators()
        losses: list[float | None] = []
        if request.steps:
            first, workload = recorder.progress.position, recorder.context.workload
            batches = [workload.batch(recorder.spec, first + n) for n in range(request.steps)]
            go_on = functools.partial(recorder.trainer.run, batches, losses.append)
            _, raised = _together(recorder.context, "train", go_on)
        fetched = tuple(None if loss is None else float(loss) for loss in losses)
        attempt = Attempt(raised) if raised else Attempt("", record, None, generators, fetched)
        return _told_early(this, request.folder, attempt)


def _generators() -> str:
    """A hash of the host's random states.

    A device's own stream shows only in the losses of a model with dropout.
    """
    every = (random.getstate(), numpy.random.get_state(), torch.get_rng_state().numpy())
    with numpy.printoptions(threshold=sys.maxsize):
        return hashlib.sha256(repr(every).encode()).hexdigest()


def try_save(this: Rank, job: Job, request: TrySave) -> Attempt:
    plan = Plan(steps=1, resume=Resume(request.path, 0, None))
    with recording(this, job, plan, request.folder) as recorder:
        recorder.begin()
        recorder.train()
        record = recorder.finish()
        Channel(request.root.parent).put("saving", None)

        def save() -> Path:
            with _files_limited(request.most_bytes, request.kill):
                return recorder.trainer.save(request.root, recorder.progress)

        saved, raised = _together(recorder.context, "save", save)
        attempt = Attempt(raised) if raised else Attempt(record=record, saved=saved)
        return _told_early(this, request.folder, attempt)


def _told_early(this: Rank, folder: Path, attempt: Attempt) -> Attempt:
    """Leave the answer in a file, since the process may not live to give it.

    A library that met the damage can crash when its objects are freed, which is no refusal.
    """
    Channel(folder).put(f"attempt.{this.rank}", encode(attempt))
    return attempt


def _together(context: Context, name: str, action: Callable[[], Any]) -> tuple[Any, str]:
    """Run `action` on every rank, and return its result and what any rank raised.

    The ranks meet in files, since no collective is safe. Unless all raise, one that does gives the
    worker up: the others are stuck in a collective, or have begun one that it never will.
    """
    result, error = None, None
    try:
        result = action()
    except BaseException as caught:  # torch's CheckpointException is no Exception
        error = caught
    channel, began = Channel(context.scratch), time.monotonic()
    names = [f"{name}.outcome{rank}" for rank in range(context.ranks)]
    said = f"{type(error).__name__}: {error}"[:500] if error is not None else ""
    channel.put(names[context.rank], said)
    while not channel.names() >= set(names):
        if error is not None and time.monotonic() - began > _PATIENCE_SECONDS:
            raise error
        pause(began)
    outcomes = [str(channel.get(name)) for name in names]
    if error is not None and not all(outcomes):
        raise error
    return result, next(filter(None, outcomes), "")


@contextlib.contextmanager
def _files_limited(most_bytes: int, kill: bool) -> Iterator[None]:
    """Limit the size of the files that this process writes.

    At the limit a write fails, or the kernel kills the process: always at the same byte.
    """
    sys.stdout.flush()
    limits = {
        kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE)
    }
    logs = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "wb") as nowhere:  # the log may be over the limit already
        for number in logs:
            os.dup2(nowhere.fileno(), number)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
    for (kind, (_, hard)), soft in zip(limits.items(), (most_bytes, 0)):
        resource.setrlimit(kind, (soft, hard))
    try:
        yield
    finally:
        for kind, limit in limits.items():
            resource.setrlimit(kind, limit)
        signal.signal(signal.SIGXFSZ, handler)
        for number, log in logs.items():
            os.dup2(log, number)
            os.close(log)
