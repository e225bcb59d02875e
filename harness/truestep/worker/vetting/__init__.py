"""Whether a kept checkpoint, which may be a stranger's, would run code when its stack loads it."""

from __future__ import annotations

from truestep.imports import resolve
from truestep.protocol.messages import Job
from truestep.protocol.requests import Returned, Vet
from truestep.worker.rank import Rank
from truestep.worker.vetting.containers import Search
from truestep.worker.vetting.pickles import Foreign, Refused


def vet(this: Rank, job: Job, request: Vet) -> Returned:
    """The reason to refuse a kept checkpoint, or None."""
    if this.rank:
        return Returned(None)
    trainer = resolve(job.trainer)
    search = Search(trainer.checkpoint_classes)
    files = sorted(file for file in request.folder.rglob("*") if file.is_file())
    try:
        # Every file, since a checkpoint's index may point to any of them.
        for file in files:
            search.file(file)
            for pickled in trainer.pickles_in(file):
                search.content(pickled)
    except Foreign as names:
        return Returned(
            f"{file.relative_to(request.folder)} would run {names}. If the stack itself saves "
            f"that, and it only holds data, add it to {trainer.__name__}.checkpoint_classes"
        )
    except Refused as why:
        return Returned(f"{file.relative_to(request.folder)} {why}")
    except Exception as error:  # each kind of archive has errors of its own
        return Returned(f"{file.relative_to(request.folder)} cannot be vetted: {error}")
    return Returned(None)
