"""The trainer. Its model is always on the SDK's CPU backend, where it is saved and loaded.

`eager` trains that model. The other configurations send its state to a job, and take each step's
weights from the checkpoints that come back.
"""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn

import truestep
from truestep import Backend, Batch, Context, Progress, RunSpec, Site, Trainer, Unsupported
from truestep_cerebras import cluster, environment, feed, hdf5, lowering, optimizers, sdk
from truestep_cerebras.job import Job, JobFailed
from truestep_cerebras.program import Program
from truestep_cerebras.sdk import cstorch
from truestep_cerebras.settings import Settings

AfterStep = Callable[[Any], None]


class CerebrasTrainer(Trainer):
    @classmethod
    def backend(cls, site: Site) -> Backend:
        settings = Settings.read(site.options)
        backend = sdk.describe(settings)
        if settings.address:
            cluster.require_listener(settings.address)
        if backend.hardware:  # a compile mounts nothing
            with cluster.connect(settings):
                pass
        return backend

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.settings = Settings.read(context.options)
        self.numerics = optimizers.numerics(spec)
        self.is_eager = context.config == "eager"
        if spec.recompute:
            truestep.recompute_blocks(model, context.workload.layout)
        self.program = Program(model, spec, sdk.cpu_backend(context.scratch / "artifacts"))
        self.remarks: list[str] = []
        self.last_gradients: Mapping[str, Tensor] = {}
        if self.is_eager and context.observed:
            self.program.show_gradients = self._keep_gradients

    def _keep_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        self.last_gradients = gradients

    def run(self, batches: Sequence[Batch], after_step: AfterStep) -> None:
        job = self.new_job(batches)
        if self.is_eager:
            self._run_here(job, after_step)
        else:
            outcome = self._results(job)
            self.program.seconds = outcome["seconds"]
            for step, loss in enumerate(outcome["losses"], 1):
                if step == len(batches):
                    self.program.restore(sdk.read(job.checkpoint(step)))
                elif job.every_step:
                    self.program.restore_model(sdk.read(job.checkpoint(step))["model"])
                after_step(loss)
        shutil.rmtree(job.folder)

    def _run_here(self, job: Job, after_step: AfterStep) -> None:
        def report(last: int) -> None:
            for step in range(last if job.every_step else 1, last + 1):
                after_step(self.program.losses.get(step))

        sdk.cpu_backend(job.folder / "artifacts")
        interval = self.settings.loss_interval
        self.program.train(job.folder, job.batches, report, job.every_step, interval)

    def evaluate(self, batch: Batch) -> float:
        job = self.new_job([batch], evaluate=True)
        if self.is_eager:
            sdk.cpu_backend(job.folder / "artifacts")
            self.program.evaluate(job.folder, batch.index)
        loss: float = self.program.losses[1] if self.is_eager else self._results(job)["losses"][0]
        shutil.rmtree(job.folder)
        return loss

    def new_job(self, batches: Sequence[Batch], evaluate: bool = False) -> Job:
        """A folder with the batches, and what is to be done with them."""
        folder = Path(tempfile.mkdtemp(prefix="job", dir=self.context.scratch))
        folder.chmod(self.context.scratch.stat().st_mode)  # for the cluster's input workers
        feed.write_batches(folder, batches)
        return Job(
            self.spec.variant("mode", "wafer" if self.settings.address else "cpu"),
            folder,
            self.context.workload,
            self.spec,
            self.settings,
            range(batches[0].index, batches[-1].index + 1),
            every_step=self.context.observed,
            evaluate=evaluate,
        )

    def hand_over(self, job: Job) -> None:
        job.checkpoint(0).parent.mkdir()
        cstorch.save(self.program.state(), str(job.checkpoint(0)))

    def submit(self, job: Job) -> dict[str, Any]:
        if job.mode == "wafer":
            settings = job.settings if job.evaluate else self._without_tiles(job.settings)
            settled = environment.prepared(settings, self.context)
            self.remarks.append(settled.note)
            job = dataclasses.replace(job, settings=settings, environment=settled)
        self.hand_over(job)
        if job.mode == "cpu" and not self.spec.variant("mode"):
            return job.carry_out()  # a process for each would take seconds
        what = "waiting for its job on the cluster" if job.is_remote else "running a job"
        with self.context.compiling(), self.context.doing(what):
            return job.carry_out_apart()

    def _without_tiles(self, settings: Settings) -> Settings:
        """The CPU takes BatchNorm's statistics over the batch, of which a tile is a part."""
        if not any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.model.modules()):
            return settings
        tile = settings.micro_batch_size
        is_tiled = isinstance(tile, int) and tile < self.spec.global_batch
        if is_tiled or settings.cluster.get("num_csx", 1) > 1:
            raise Unsupported(
                "BatchNorm's statistics depend on how the cluster splits the batch; "
                "leave out num_csx and micro_batch_size"
            )
        self.remarks.append("a model with BatchNorm trains with micro_batch_size=none")
        return dataclasses.replace(settings, micro_batch_size=None)

    def _results(self, job: Job) -> dict[str, Any]:
        """A step that does not lower fails the lowering suite, and gives the others no numbers."""
        try:
            return self.submit(job)
        except JobFailed as failure:
            if operator := lowering.lacking(str(failure)):
                raise Unsupported(f"the SDK cannot lower this step's {operator}") from failure
            raise

    def time_calls(self, batches: Sequence[Batch]) -> Sequence[float]:
        """From one loss to the next within one run, so start-up falls on the first alone."""
        self.settings = dataclasses.replace(self.settings, loss_interval=1)
        self.run(batches, lambda loss: None)
        return self.program.seconds

    def notes(self) -> Sequence[str]:
        return list(dict.fromkeys(self.remarks))

    def weights(self) -> Mapping[str, Tensor]:
        # As they are stored: applying the masks here would hide a weight that came back.
        return self.program.split(self.model.state_dict())[0]

    def masks(self) -> Mapping[str, Tensor]:
        return self.program.split(self.model.state_dict())[1]

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        self.program.prune(masks)

    def gradients(self) -> Mapping[str, Tensor]:
        return self.last_gradients

    def optimizer_state(self) -> Mapping[str, Mapping[str, Tensor]]:
        slots: dict[str, dict[str, Tensor]] = {}
        for name, parameter in self.model.named_parameters() if self.is_eager else ():
            for slot, value in self.program.optimizer.state.get(parameter, {}).items():
                slots.setdefault(slot, {})[name] = value
        return slots

    def save(self, root: Path, progress: Progress) -> Path:
        file = truestep.new_checkpoint_folder(root, progress.step)
        # The data position is the restartable loader's own. The SDK has no global step.
        cstorch.save({**self.program.state(), "global_step": progress.step}, str(file))
        return file

    def load(self, path: Path, weights_only: bool) -> Progress:
        state = sdk.read(path)
        if weights_only:
            self.program.restore_model(state["model"])
            return Progress()
        self.program.restore(state)
        return Progress(state["global_step"], self.program.loader_state["position"])

    @classmethod
    def pickles_in(cls, file: Path) -> Iterable[bytes]:
        return hdf5.pickles_in(file)

    def checkpoints(self, root: Path) -> Sequence[Path]:
        return truestep.numbered_checkpoints(root)

    def plain_weights(self, checkpoint: Path) -> Mapping[str, Tensor]:
        return self.program.split(sdk.read(checkpoint)["model"])[0]

    @classmethod
    def read_plain(cls, file: Path) -> Mapping[str, Tensor]:
        return sdk.read(file, weights_only=True)
