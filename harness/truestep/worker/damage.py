"""Loads and saves that may well fail. A failure is an answer here, and the worker lives on."""

from __future__ import annotations

import contextlib
import hashlib
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import torch

from truestep.protocol.channel import Channel, pause
from truestep.trainer import Context, Progress, Trainer
from truestep.worker.serve import Rank
from truestep.worker.session import Session

_PATIENCE_SECONDS = 3


def try_load(
    this: Rank, job: Mapping[str, Any], path: str, weights_only: bool, latest_under: str | None
) -> dict[str, Any]:
    """Load into a new trainer: `path`, or else the latest that it lists under a folder."""
    with Session.prepare(this, job, observed=True).trainer() as trainer:

        def load() -> Progress:
            chosen = trainer.checkpoints(Path(latest_under))[-1] if latest_under else Path(path)
            return trainer.load(chosen, weights_only)

        progress, raised = _together(trainer.context, "load", load)
        if raised:
            return {"raised": raised}
        # A stack that reads lazily meets the damage only now.
        state, raised = _together(trainer.context, "read", lambda: _digests(trainer, progress))
        return {"raised": raised} if raised else {"state": state}


def try_save(
    this: Rank, job: Mapping[str, Any], path: str, root: str, most_bytes: int, kill: bool
) -> dict[str, Any]:
    """Resume, take a step, and save beside `path` while no file may outgrow `most_bytes`."""
    with Session.prepare(this, job, observed=True).trainer() as trainer:
        context, before = trainer.context, trainer.load(Path(path), weights_only=False)
        trainer.run([context.workload.batch(trainer.spec, before.position)], lambda loss: None)
        progress = Progress(before.step + 1, before.position + 1)
        state = _digests(trainer, progress)
        Channel(Path(root).parent).put("saving", None)

        def save() -> Path:
            with _files_limited(most_bytes, kill):
                return trainer.save(Path(root), progress)

        saved, raised = _together(context, "save", save)
        return {"raised": raised} if raised else {"state": state, "path": str(saved)}


def _together(context: Context, name: str, action: Callable[[], Any]) -> tuple[Any, str]:
    """The result, and what any rank raised. The ranks meet in files, since no collective is safe.

    If the others are stuck in one, the rank that raised gives the worker up.
    """
    result, error = None, None
    try:
        result = action()
    except Exception as caught:
        error = caught
    channel, began = Channel(context.scratch), time.monotonic()
    names = [f"{name}.outcome{rank}" for rank in range(context.ranks)]
    said = f"{type(error).__name__}: {error}"[:500] if error is not None else ""
    channel.put(names[context.rank], said)
    while not channel.names() >= set(names):
        if error is not None and time.monotonic() - began > _PATIENCE_SECONDS:
            raise error
        pause(began)
    return result, next(filter(None, map(channel.get, names)), "")


@contextlib.contextmanager
def _files_limited(most_bytes: int, kill: bool) -> Iterator[None]:
    """At the limit a write fails, or the kernel kills the process: always at the same byte."""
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


def _digests(trainer: Trainer, progress: Progress) -> dict[str, str]:
    sections = {"": trainer.weights(), "masters/": trainer.master_weights()}
    sections.update({f"optimizer/{slot}/": t for slot, t in trainer.optimizer_state().items()})
    found = {"progress": repr(progress), "loss scale": repr(float(trainer.loss_scale()))}
    for prefix, tensors in sections.items():
        # As in a trace, only rank 0 need show more than its weights.
        for name, tensor in tensors.items() if not (prefix and trainer.context.rank) else ():
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.copy_(tensor.detach().reshape(-1))
            found[prefix + name] = hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
    return found
