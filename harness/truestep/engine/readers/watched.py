"""What the recorders of a watched command wrote, read back."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Iterator

from truestep.capture.tape.format import Recording
from truestep.capture.tape.samples import StoredCalls
from truestep.codec import decode
from truestep.engine.views import RankRecord, Tensors
from truestep.protocol.channel import Channel
from truestep.protocol.guarded import Look
from truestep.protocol.influence import Influence
from truestep.protocol.observed import Backward, Opening, OptimizerCall
from truestep.protocol.saved import SavedFile
from truestep.protocol.tensorfile import TensorFile
from truestep.protocol.watched import Process, jobs_of, processes_in


def read_jobs(folder: Path) -> list[list[RankRecord]]:
    """The ranks of each job that took a step. Without any, there is one job without ranks."""
    stepped = {own: process for own, process in processes_in(folder).items() if process.steps}
    return [[_rank(*item) for item in job.items()] for job in jobs_of(stepped) or [{}]]


def read_look(folder: Path) -> tuple[Look, RankRecord]:
    own = Channel(folder)
    look, rank = decode(Look, own.get("look")), _rank(folder, decode(Process, own.get("process")))
    rank.counts = look.counts
    return look, rank


def _rank(folder: Path, process: Process) -> RankRecord:
    rank = RankRecord(process, _records(folder))
    for stem in _stems(folder, "calls"):
        step = int(stem.name[len("calls") :].partition("_")[0])
        rank.logs.append((step, stem.name, partial(StoredCalls.read, stem)))
    for stem in _stems(folder, "tape", ".safetensors"):
        rank.tapes[int(stem.name[len("tape") :])] = partial(Recording.read, stem)
    for file in folder.glob("weight*.safetensors"):
        rank.taped_weights[file.stem] = partial(TensorFile.open, file)
    return rank


def _records(folder: Path) -> Iterator[tuple[object, Tensors]]:
    kinds = {"pass": Backward, "opening": Opening, "step": OptimizerCall, "influence": Influence}
    for kind, record in {**kinds, "save": SavedFile}.items():
        for stem in _stems(folder, kind):
            data = Channel(folder).get(f"{stem.name}.json")
            yield decode(record, data), TensorFile.open(stem.with_suffix(".safetensors"))


def _stems(folder: Path, kind: str, suffix: str = ".json") -> list[Path]:
    """The files of a kind without their suffix, in the order of the numbers in which they end."""
    stems = (file.with_suffix("") for file in folder.glob(f"{kind}[0-9]*{suffix}"))
    return sorted(stems, key=lambda stem: int(stem.name[len(kind) :].rpartition("_")[2]))
