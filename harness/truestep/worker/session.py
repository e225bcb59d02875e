"""Building a plugin's trainer for one request, and the preflight."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.metadata
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import torch
from torch import nn

from truestep.errors import Unsupported
from truestep.imports import resolve
from truestep.protocol.messages import Job
from truestep.protocol.requests import CallFunction, Convert, Describe, Done, Prepare, Returned
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trainer import Context, Trainer
from truestep.worker import contract
from truestep.worker.host.machine import describe_machine
from truestep.worker.rank import Rank
from truestep.workloads.base import derive_seed, open_workload
from truestep.workloads.own import OwnWorkload
from truestep.workloads.own.trials import first_line, raises_in_plain_torch
from truestep.workloads.threads import use_threads


@dataclass
class PreparedModel:
    """A model, not yet handed to the trainer that will be built for it."""

    trainer_class: type[Trainer]
    model: nn.Module
    spec: RunSpec
    context: Context

    @classmethod
    def prepare(
        cls, this: Rank, job: Job, observed: bool, start_from: Path | None = None
    ) -> PreparedModel:
        spec, workload = job.spec, open_workload(job.workload)
        model = workload.build(spec)
        trainer_class = resolve(job.trainer)
        if job.wrapper:
            trainer_class = resolve(job.wrapper.factory)(trainer_class, job.wrapper.argument)
        if start_from:
            # A tensor that is missing keeps another value, and so becomes a finding.
            model.load_state_dict(trainer_class.read_plain(start_from), strict=False)
        use_threads(model, this.threads)
        context = Context(
            config=job.config,
            options=job.options,
            workload=workload,
            example=workload.batch(spec, 0),
            seed=derive_seed("stream", spec.seed, spec.weights_seed, this.rank),
            cache=job.cache,
            scratch=job.scratch,
            observed=observed,
            rank=this.rank,
            ranks=this.ranks,
            data=job.data,
            momentum_masks=workload.masks(model, spec.momentum_mask),
            compiling=this.compiling,
            doing=this.doing,
        )
        return cls(trainer_class, model, spec, context)

    @contextlib.contextmanager
    def trainer(self) -> Iterator[Trainer]:
        torch.manual_seed(self.context.seed)
        trainer = self.trainer_class(self.model, self.spec, self.context)
        try:
            contract.check_built(trainer)
            yield trainer
        except BaseException as error:
            with contextlib.suppress(Exception):  # the first error is the one to report
                trainer.close()
            if self._is_the_models_own_limit(error):
                raise Unsupported(
                    f"{self.spec.workload} does not run in {self.spec.precision} in plain PyTorch "
                    f"on this CPU either ({first_line(error)})"
                ) from error
            raise
        trainer.close()

    def _is_the_models_own_limit(self, error: BaseException) -> bool:
        workload = self.context.workload
        return (
            isinstance(error, RuntimeError)
            and isinstance(workload, OwnWorkload)
            and self.spec.precision != "fp32"
            and raises_in_plain_torch(workload, self.spec, error)
        )


def call(this: Rank, job: Job, request: CallFunction) -> Returned:
    session = PreparedModel.prepare(this, job, observed=True)
    torch.manual_seed(session.context.seed)
    return Returned(resolve(request.name)(session.context, session.spec, **request.arguments))


def convert(this: Rank, job: Job, request: Convert) -> Done:
    with PreparedModel.prepare(this, job, observed=False).trainer() as trainer:
        state = trainer.plain_weights(request.checkpoint)
        if this.rank == 0:
            torch.save({name: t.detach().cpu().clone() for name, t in state.items()}, request.file)
    return Done()


def prepare(this: Rank, request: Prepare) -> Done:
    open_workload(request.workload)
    gc.freeze()  # later collections then skip all that the imports made
    return Done()


def describe(this: Rank, request: Describe) -> Backend:
    trainer_class = resolve(request.trainer)
    contract.check_class(request.trainer, trainer_class, request.features)
    backend: Backend = trainer_class.backend(request.site)
    contract.returned("Trainer.backend", backend, Backend, "a truestep.Backend")
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["transformers"] = importlib.metadata.version("transformers")
    machine = "; ".join(filter(None, (backend.machine, describe_machine())))
    versions.update({name: str(version) for name, version in backend.versions.items()})
    return dataclasses.replace(backend, versions=versions, machine=machine)
