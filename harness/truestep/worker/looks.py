"""The reference's answer to `truestep guard`: the verdict on one look at a job."""

from __future__ import annotations

import functools
import time
from pathlib import Path

import torch

from truestep.engine.checks.links.record import Script
from truestep.engine.checks.script import verdict_on_look
from truestep.engine.readers.watched import read_look
from truestep.engine.views import RankRecord
from truestep.protocol.guarded import JudgeLook, LookVerdict
from truestep.worker.rank import Rank


def judge_look(this: Rank, request: JudgeLook) -> LookVerdict:
    torch.set_num_threads(this.threads)
    return verdict_on(request)


def verdict_on(request: JudgeLook) -> LookVerdict:
    def keep(name: str, data: object) -> None:
        torch.save(data, request.folders[0] / name)

    looks, ranks = zip(*map(read_look, request.folders))
    first, earlier = _earlier(request.first), _earlier(request.earlier)
    for rank in ranks:
        rank.first, rank.earlier = first.get(rank.number), earlier.get(rank.number)
    script = Script(ranks, len(ranks[0].views), keep)
    steps = tuple(view.step.number for view in ranks[0].views[: script.steps])
    return LookVerdict(verdict_on_look(script, looks[0].kind), steps, time.process_time())


@functools.lru_cache(maxsize=2)
def _earlier(folders: tuple[Path, ...]) -> dict[int, RankRecord]:
    return {rank.number: rank for _, rank in map(read_look, folders)}
