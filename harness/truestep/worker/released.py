"""The services that `Device.request` names, with the arguments and replies of the first release."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any, Callable, Sequence

from truestep.codec import decode, encode
from truestep.errors import unknown
from truestep.protocol import requests
from truestep.protocol.messages import Job
from truestep.protocol.tensorfile import TensorFile, bytes_of
from truestep.trainer import Progress
from truestep.worker import damage, record, session, timing
from truestep.worker.rank import Rank


def serve(this: Rank, job: Job, request: requests.ReleasedService) -> requests.Value:
    if request.name not in _SERVICES:
        raise unknown("service", request.name, _SERVICES)
    return requests.Value(_SERVICES[request.name](this, job, **request.arguments))


def _plain(kind: type, handler: Callable[..., object]) -> Callable[..., Any]:
    def service(this: Rank, job: Job, /, **arguments: Any) -> Any:
        reply = handler(this, job, decode(kind, arguments))
        return reply.json if isinstance(reply, requests.Value) else encode(reply) or None

    return service


def _record(this: Rank, job: Job, plan: Any) -> Any:
    request = decode(requests.Record, {"plan": plan, "folder": plan["folder"]})
    return encode(record.record(this, job, request))


def _with_digests(kind: type, handler: Callable[..., requests.Attempt]) -> Callable[..., Any]:
    def service(this: Rank, job: Job, /, **arguments: Any) -> Any:
        attempt = handler(this, job, decode(kind, {**arguments, "folder": str(job.scratch)}))
        if attempt.record is None:
            return {"raised": attempt.raised}
        final = attempt.record.trace(job.scratch).final
        progress = Progress(final.step, final.position)
        state = {"progress": repr(progress), "loss scale": repr(final.loss_scale)}
        for key, tensor in TensorFile.open(final.file(this.rank)).items():
            section, _, name = key.partition("/")
            if section in ("weights", "masters", "optimizer"):
                digest = hashlib.sha256(bytes_of(tensor).data)
                state[name if section == "weights" else key] = digest.hexdigest()
        return {"state": state, **({"path": str(attempt.saved)} if attempt.saved else {})}

    return service


def _long_run(
    this: Rank,
    job: Job,
    first: int,
    last: int,
    evaluate_at: Sequence[int],
    feed: str,
    load: str | None = None,
    save_under: str | None = None,
) -> Any:
    plan = requests.Plan(
        steps=last - first,
        observe=False,
        evaluate=tuple(step - first for step in evaluate_at if step > first),
        resume=requests.Resume(Path(load), first, None) if load else None,
        validates=True,
        feed=Path(feed),
    )
    with record.recording(this, job, plan, job.scratch) as recorder:
        recorder.begin()
        recorder.train()
        trace = recorder.finish().trace(job.scratch)
        saved = save_under and str(recorder.trainer.save(Path(save_under), recorder.progress))
    return {"points": trace.points(first), "checkpoint": saved}


_SERVICES: dict[str, Callable[..., Any]] = {
    "session:call": _plain(requests.Call, session.call),
    "handover:convert": _plain(requests.Convert, session.convert),
    "timing:time_steps": _plain(requests.TimeSteps, timing.time_steps),
    "timing:profile": _plain(requests.Profile, timing.profile),
    "record:record": _record,
    "damage:try_load": _with_digests(requests.TryLoad, damage.try_load),
    "damage:try_save": _with_digests(requests.TrySave, damage.try_save),
    "long_run:train": _long_run,
}
