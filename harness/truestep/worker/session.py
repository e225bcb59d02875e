"""Building a plugin's trainer for one request, and the preflight."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.metadata
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import nn

from truestep.imports import resolve
from truestep.spec import RunSpec
from truestep.target import Backend, WorkloadInfo
from truestep.trainer import Context, Site, Trainer
from truestep.worker import contract
from truestep.worker.machine import describe_machine
from truestep.worker.serve import Rank
from truestep.workloads.base import derive_seed, open_workload

_THREADED_FROM_PARAMETERS = 2_000_000


@dataclass
class Session:
    """A model, not yet handed to the trainer that will be built for it."""

    trainer_class: type[Trainer]
    model: nn.Module
    spec: RunSpec
    context: Context

    @classmethod
    def prepare(cls, this: Rank, job: Mapping[str, Any], observed: bool) -> Session:
        spec = RunSpec.from_json(job["spec"])
        workload = open_workload(WorkloadInfo.from_json(job["workload"]))
        model = workload.build(spec)
        trainer_class = resolve(job["trainer"])
        if job.get("planted"):
            plant = resolve("truestep.selftest.planted:with_fault")
            trainer_class = plant(trainer_class, job["planted"])
        if job.get("start_from"):
            # A tensor that is missing keeps another value, and so becomes a finding.
            model.load_state_dict(trainer_class.read_plain(Path(job["start_from"])), strict=False)
        use_threads(model, this.threads)
        context = Context(
            config=job["config"],
            options=job["options"],
            workload=workload,
            example=workload.batch(spec, 0),
            seed=derive_seed("stream", spec.seed, spec.weights_seed, this.rank),
            cache=Path(job["cache"]),
            scratch=Path(job["scratch"]),
            observed=observed,
            rank=this.rank,
            ranks=this.ranks,
            data=job["data"],
            momentum_masks=workload.masks(model, spec.momentum_mask),
            compiling=this.compiling,
        )
        return cls(trainer_class, model, spec, context)

    @contextlib.contextmanager
    def trainer(self) -> Iterator[Trainer]:
        torch.manual_seed(self.context.seed)
        trainer = self.trainer_class(self.model, self.spec, self.context)
        try:
            contract.check_built(trainer)
            yield trainer
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to report
                trainer.close()
            raise
        trainer.close()


def use_threads(model: nn.Module, available: int) -> None:
    """Threads only slow a small model down."""
    large = sum(p.numel() for p in model.parameters()) >= _THREADED_FROM_PARAMETERS
    torch.set_num_threads(available if large else 1)


def call(this: Rank, job: Mapping[str, Any], name: str, arguments: Mapping[str, Any]) -> Any:
    """Call a plugin's own function as `function(context, spec, **arguments)`."""
    session = Session.prepare(this, job, observed=True)
    torch.manual_seed(session.context.seed)
    return resolve(name)(session.context, session.spec, **arguments)


def prepare(this: Rank, workload: Mapping[str, Any]) -> None:
    """Import a workload's libraries."""
    open_workload(WorkloadInfo.from_json(workload))
    gc.collect()
    gc.freeze()  # later collections then skip all that the imports made


def describe(
    this: Rank, trainer: str, site: Mapping[str, Any], features: list[str]
) -> dict[str, Any]:
    """Import the trainer, check it against what its plugin claims, and find the device."""
    trainer_class = resolve(trainer)
    contract.check_class(trainer, trainer_class, features)
    backend = trainer_class.backend(Site(**site))
    contract.returned("Trainer.backend", backend, Backend, "a truestep.Backend")
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["transformers"] = importlib.metadata.version("transformers")
    machine = "; ".join(filter(None, (backend.machine, describe_machine())))
    versions.update(backend.versions)
    return dataclasses.asdict(dataclasses.replace(backend, versions=versions, machine=machine))
