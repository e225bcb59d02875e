"""Training through PopTorch. The code is the same for hardware, the IPU Model and the emulator."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import truestep
from truestep import Backend, Batch, Context, Numerics, Progress, RunSpec, Trainer, Unsupported
from truestep_ipu import backend, cache, layers, memory, options, waiting
from truestep_ipu.evidence import RecomputeEvidence
from truestep_ipu.layers import WithLoss
from truestep_ipu.trial import Trial
from truestep_ipu.workarounds import Workarounds

_SLOTS = {"Accl1": "exp_avg", "Accl2": "exp_avg_sq", "Step": "step"}


class IpuTrainer(Trainer):
    repeat_with = "truestep_ipu.repeat"

    @classmethod
    def backend(cls, site: truestep.Site) -> Backend:
        return backend.describe(site)

    @classmethod
    def counts_recompute(cls, config: str) -> bool:
        return True

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.backend_name, self.poptorch = backend.load(context.options["backend"])
        if self.backend_name == "ipu_model" and (spec.replicas > 1 or spec.dropout):
            raise Unsupported("the IPU Model has neither replication nor the IPU's random state")
        self.numerics = Numerics(
            storage=spec.precision,
            buffers=spec.precision,
            compute=spec.precision,
            # Without an accumulator, the replicas add up their gradients as they are.
            reduction=spec.precision if spec.accumulation == 1 < spec.replicas else "fp32",
            adam_step=spec.precision,
            stochastic_rounding=spec.variant("rounding") == "stochastic",
            tanh_gelu=True,
            gradients_recombined=True,
            clip_eps=0.0,
            lamb_weight_norm_cap=65500.0,
        )
        self.trial = Trial(model, context.example)
        self.prepare_model()
        self.constants = self.trial.constants(training=True)
        self.wrapped = WithLoss(self.poptorch, model, list(context.example.inputs))
        # Built after every layer is in place, or it would train tensors that are gone.
        self.optimizer = options.build_optimizer(self.poptorch, model, spec)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, spec.rate_factor)
        # An anchor goes to the host at every micro-batch, so a run that nobody watches has none.
        self.anchors = []
        if context.observed and spec.device_iterations == 1:
            unused = self.trial.unused_parameters()
            named = model.named_parameters()
            self.anchors = [name for name, p in named if p.requires_grad and name not in unused]
        self.evaluator: Any = None
        self.recomputed = 0
        self.compile()

    def prepare_model(self) -> None:
        model, spec, layout = self.model, self.spec, self.context.workload.layout
        model.to(truestep.DTYPES[spec.precision])
        ipus = int(self.context.options["ipus"]) if self.context.config == "pipelined" else 1
        memory.require_room(model, spec, layers.ipu_of_block(layout, ipus) if ipus > 1 else {})
        self.workarounds = Workarounds(model)
        self.serialization = layers.Serialization(self.poptorch, model, layout, spec.serialization)
        # A mask can act only inside the graph, so one of ones is there from the start.
        for name in layout.maskable if spec.sparsity is not None else ():
            module, _, attribute = name.rpartition(".")
            prune.identity(model.get_submodule(module), attribute)
        self.placement = layers.place(self.poptorch, model, layout, ipus) if ipus > 1 else []
        if spec.recompute:
            layers.keep_block_outputs(self.poptorch, model, layout)

    def training_options(self) -> Any:
        chosen = options.training_options(self.poptorch, self.backend_name, self.spec, self.context)
        for name in self.anchors:
            chosen.anchorTensor(name, f"Gradient___{WithLoss.PREFIX}{name}")
        return chosen

    def use_cache(self, chosen: Any, constants: str, cached: bool = True) -> Path:
        context = self.context
        folder = cache.folder(self.backend_name, self.model, self.spec, context, constants)
        # The IPU Model has no cache, and a cached graph gets no report.
        cached = cached and self.backend_name != "ipu_model" and not context.profile
        chosen.enableExecutableCaching(str(folder) if cached else None)
        return folder

    def compile(self, cached: bool = True) -> None:
        context, chosen = self.context, self.training_options()
        folder = self.use_cache(chosen, self.constants, cached)
        self.executor = self.poptorch.trainingModel(self.wrapped, chosen, self.optimizer)
        rows = _joined([context.example] * self.spec.device_iterations)
        waiting.compile_when_free(self.poptorch, context, lambda: self.executor.compile(*rows))
        if context.config == "pipelined":
            count = RecomputeEvidence(folder, type(self)).count(self.executor)
            if count is None and cached:
                self.executor.destroy()
                self.compile(cached=False)
            else:
                self.recomputed = count or 0

    def compile_again(self) -> None:
        """Go on in a new executable, which takes the weights and the optimizer from the host."""
        random = self.executor.rng_state
        self.close()
        self.compile()
        self.executor.rng_state = random

    def attaches(self, executor: Any) -> bool:
        """False if others have taken the IPUs. PopTorch would crash on a second attempt."""
        try:
            executor.attachToDevice()
        except self.poptorch.Error as error:
            if not waiting.is_busy(error):
                raise
            return False
        return True

    def run(self, batches: Sequence[Batch], after_step: Callable[[float | None], None]) -> None:
        iterations = self.spec.device_iterations
        if len(batches) % iterations or (iterations > 1 and self.context.observed):
            raise Unsupported("the host cannot stop or look between device iterations")
        for start in range(0, len(batches), iterations):
            losses = self.executor(*_joined(batches[start : start + iterations]))
            self.advance_schedule()
            for loss in losses.double().reshape(iterations, -1).mean(1):
                after_step(float(loss))

    def advance_schedule(self) -> None:
        if self.spec.schedule == "constant":
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch misses the host's optimizer.step()
            self.schedule.step()
        self.executor.setOptimizer(self.optimizer)

    def evaluate(self, batch: Batch) -> float:
        self.executor.detachFromDevice()
        rows = _joined([batch])
        if self.evaluator is None or not self.attaches(self.evaluator):
            self.compile_evaluator(rows)
        losses = self.evaluator(*rows)
        self.evaluator.detachFromDevice()
        if not self.attaches(self.executor):
            self.compile_again()
        return float(losses.double().mean())

    def compile_evaluator(self, rows: Sequence[Tensor]) -> None:
        chosen = options.common_options(self.poptorch, self.backend_name, self.spec, self.context)
        chosen.deviceIterations(self.spec.accumulation)
        self.use_cache(chosen, self.trial.constants(training=False))
        self.evaluator = self.poptorch.inferenceModel(self.wrapped.eval(), chosen)
        waiting.compile_when_free(
            self.poptorch, self.context, lambda: self.evaluator.compile(*rows)
        )
        self.wrapped.train()

    def host_state(self) -> dict[str, Tensor]:
        self.executor.copyWeightsToHost()
        return self.serialization.joined(self.workarounds.plain(self.wrapped.state_dict()))

    def weights(self) -> Mapping[str, Tensor]:
        state = {name[len(WithLoss.PREFIX) :]: value for name, value in self.host_state().items()}
        return truestep.apply_pruning(state)

    def gradients(self) -> Mapping[str, Tensor]:
        count = self.spec.accumulation * self.spec.replicas
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        averaged = {}
        for name in self.anchors:
            each = self.executor.getAnchoredTensor(name).reshape(count, *shapes[name])
            averaged[truestep.unpruned_name(name)] = (
                each.float().mean(0) / self.spec.first_loss_scale
            )
        return self.serialization.joined(averaged)

    def optimizer_state(self) -> Mapping[str, Mapping[str, Tensor]]:
        slots: dict[str, dict[str, Tensor]] = {}
        state = self.serialization.joined(self.optimizer.state_dict()["ipu_state"] or {})
        for key, value in state.items():
            slot, _, name = key.partition(f"___{WithLoss.PREFIX}")
            if slot == "Accl1" and self.spec.optimizer == "momentum":
                slot, value = "momentum_buffer", value / self.spec.first_loss_scale
            slots.setdefault(_SLOTS.get(slot, slot), {})[truestep.unpruned_name(name)] = value
        return slots

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        self.executor.copyWeightsToHost()  # or the upload would undo the training
        for name, mask in masks.items():
            self.model.get_buffer(f"{name}_mask").copy_(mask)
        self.executor.copyWeightsToDevice()

    def masks(self) -> Mapping[str, Tensor]:
        names = self.context.workload.layout.maskable if self.spec.sparsity is not None else ()
        return {name: self.model.get_buffer(f"{name}_mask").bool() for name in names}

    def save(self, root: Path, progress: Progress) -> Path:
        folder = truestep.new_checkpoint_folder(root, progress.step)
        folder.mkdir()
        state = {
            "model": self.host_state(),
            "optimizer": _renamed(self.optimizer.state_dict(), self.serialization.joined),
            "schedule": self.schedule.state_dict(),
            "random": self.executor.rng_state,
            "progress": dataclasses.asdict(progress),
        }
        torch.save(state, folder / "state.pt")
        return folder

    def load(self, path: Path, weights_only: bool) -> Progress:
        state = torch.load(path / "state.pt")
        compiled_in = cache.frozen_buffers(self.model)
        self.executor.load_state_dict(self.serialization.split(state["model"]))
        if cache.frozen_buffers(self.model) != compiled_in:
            self.compile_again()
        if weights_only:
            return Progress()
        saved = _renamed(state["optimizer"], self.serialization.split)
        # The groups count tensors, and a split embedding has another number of them.
        ours = self.optimizer.state_dict()["param_groups"]
        groups = zip(saved["param_groups"], ours)
        saved["param_groups"] = [{**group, "params": own["params"]} for group, own in groups]
        self.optimizer.load_state_dict(saved)
        self.schedule.load_state_dict(state["schedule"])
        self.executor.setOptimizer(self.optimizer)
        self.executor.rng_state = state["random"]
        return Progress(**state["progress"])

    def checkpoints(self, root: Path) -> Sequence[Path]:
        return truestep.numbered_checkpoints(root)

    def export(self, folder: Path) -> None:
        model: Any = self.model
        model.save_pretrained(folder, state_dict=dict(self.weights()))

    def activity(self) -> Mapping[str, int]:
        return {"recompute": self.recomputed, "serialization": self.serialization.captured}

    def notes(self) -> Sequence[str]:
        notes = filter(None, (" > ".join(self.placement), *self.workarounds.notes()))
        return [f"{self.spec.workload}: {note}" for note in notes]

    def profiling(self, folder: Path) -> ContextManager[Any]:
        return contextlib.nullcontext()  # Poplar's reports are switched on in the options

    def close(self) -> None:
        if self.evaluator is not None:
            self.evaluator.destroy()
            self.evaluator = None
        self.executor.destroy()


def _joined(batches: Sequence[Batch]) -> list[Tensor]:
    """PopTorch takes rows in the order [iteration, accumulation, replica, row]."""
    return [torch.cat([batch.inputs[name] for batch in batches]) for name in batches[0].inputs]


def _renamed(
    optimizer: Mapping[str, Any], rename: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
) -> dict[str, Any]:
    on_device = {
        key: optimizer[key] and rename(optimizer[key]) for key in ("ipu_state", "ipu_param")
    }
    return {**optimizer, **on_device}
