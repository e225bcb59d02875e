"""Training through `deepspeed.initialize`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import truestep
from truestep import Backend, Batch, Context, Progress, RunSpec, Trainer
from truestep_deepspeed import autotp, checkpoints, preflight, runtime, schedules, settings
from truestep_deepspeed.declared import declare
from truestep_deepspeed.loops import DataParallel
from truestep_deepspeed.pipeline import Pipeline
from truestep_deepspeed.views import Views
from truestep_deepspeed.watched import loss_scale


class DeepSpeedTrainer(Trainer):
    checkpoint_classes = checkpoints.CLASSES

    @classmethod
    def backend(cls, site: truestep.Site) -> Backend:
        backend = runtime.describe(site)
        files = {d["path"]: d["as_written"] for d in site.data.values() if "as_written" in d}
        for path, written in files.items():
            preflight.check(runtime.load(runtime.accelerator_for(site.options)), path, written)
        return backend

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.deepspeed = runtime.start(context)
        self.had_strides = not all(parameter.is_contiguous() for parameter in model.parameters())
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        maskable = context.workload.layout.maskable if spec.sparsity is not None else ()
        # ZeRO flattens the parameters, so a mask of ones must be in place before it does.
        pruned = [prune.identity(*self._owner(name)) for name in maskable]
        is_split = bool(context.data.get("autotp")) and context.ranks > 1
        self.views = (autotp.SplitViews if is_split else Views)(model)
        sizes = [shape.numel() for shape in self.views.trainable.values()]
        self.config = settings.engine_config(context.data["config"], spec, sizes)
        if is_split:
            where = (model, context.workload.layout, context.ranks)
            self.config["tensor_parallel"] = autotp.tensor_parallel(self.deepspeed, *where)
        is_pipeline = bool(context.data.get("pipeline"))
        declared = declare(self.config, spec.precision, is_pipeline)
        self.numerics = dataclasses.replace(declared, tf32=runtime.keeps_tf32(self.deepspeed))
        kind = Pipeline if is_pipeline else DataParallel
        self.driver = kind(self.deepspeed, model, spec, context)
        groups = truestep.parameter_groups(self.driver.module, spec)  # while each has its shape
        if spec.variant("start") == "zero_init":
            self.deepspeed.zero.Init(model, config_dict_or_path=self.config)
        self.engine = self._initialize(groups)
        for module in pruned:
            # ZeRO 3's hook must gather the weight before pruning's hook reads it.
            hooks = module._forward_pre_hooks
            for key in [
                k for k, hook in hooks.items() if isinstance(hook, prune.BasePruningMethod)
            ]:
                hooks.move_to_end(key)
        for module, attribute in map(self._owner, maskable):
            # A model may ask a pruned weight for its type before that hook first makes it anew.
            kind = getattr(module, f"{attribute}_orig").dtype
            setattr(module, attribute, getattr(module, attribute).to(kind))
        self.views.attach(self.engine, context.observed)
        self.buckets = self.most_buckets = 0
        self._count_buckets()
        if self.engine.device.type != "cpu":
            self.deepspeed.get_accelerator().reset_peak_memory_stats()

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        module, _, attribute = name.rpartition(".")
        return self.model.get_submodule(module), attribute

    def _initialize(self, groups: Any) -> Any:
        spec, config, module = self.spec, self.config, self.driver.module
        kind, given = settings.torch_optimizer(spec)
        if kind == "Muon" or settings.leaves_optimizer_to_defaults(spec):  # Muon makes its own
            groups = [weight for group in groups for weight in group["params"]]
        elif scheduler := config.get("scheduler"):
            shares = [group["lr"] / spec.rate for group in groups]
            scheduler["params"] = schedules.for_groups(scheduler["params"], shares)
        arguments: dict[str, Any] = {"model_parameters": groups}
        if "optimizer" not in config:
            build = functools.partial(getattr(torch.optim, kind), **given)
            arguments = {"optimizer": build(groups)}
            if "tensor_parallel" in config:  # only the engine makes the weights that it trains
                arguments = {"optimizer": lambda _: build(truestep.parameter_groups(module, spec))}
        elif kind != "SGD" and not config["optimizer"]["params"].get("torch_adam"):
            zero = config["zero_optimization"]
            offload = (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
            builder = "CPUAdamBuilder" if offload or zero.get("cpu_offload") else "FusedAdamBuilder"
            words = f"building DeepSpeed's {builder[: -len('Builder')]}, which takes minutes once"
            with self.context.compiling(), self.context.doing(words):
                runtime.build_op(self.deepspeed, builder, self.context.cache)
        if "scheduler" not in config:
            arguments["lr_scheduler"] = functools.partial(
                torch.optim.lr_scheduler.LambdaLR, lr_lambda=spec.rate_factor
            )
        if "activation_checkpointing" in config:
            self.deepspeed.checkpointing.configure(None, deepspeed_config=config)
        return self.deepspeed.initialize(model=module, config=config, **arguments)[0]

    def _count_buckets(self) -> None:
        wrapper = self.engine.optimizer
        # Not ZeRO 3's partition_grads: DeepSpeed behaves differently once that is replaced.
        names = ("reduce_ipg_grads", f"_{type(wrapper).__name__}__reduce_and_partition_ipg_grads")
        name = next((name for name in names if hasattr(wrapper, name)), None)
        # A pipeline's stage, and a bucket as large as the model, need not fill several.
        self.has_buckets = bool(name) and not (
            self.engine.pipeline_parallelism or self.spec.variant("buckets") == "whole_model"
        )
        if name and self.has_buckets:
            reduce = getattr(wrapper, name)

            def counted(*args: Any, **kwargs: Any) -> Any:
                self.buckets += 1
                return reduce(*args, **kwargs)

            def restart(*_: Any) -> None:
                self.most_buckets, self.buckets = max(self.most_buckets, self.buckets), 0

            setattr(wrapper, name, counted)
            self.model.register_forward_pre_hook(restart)

    def step(self, batch: Batch) -> float:
        self.views.forget_gradients()
        return self.driver.step(self.engine, batch)

    def evaluate(self, batch: Batch) -> float:
        return self.driver.evaluate(self.engine, batch)

    def weights(self) -> Mapping[str, Tensor]:
        return self.views.weights()

    def master_weights(self) -> Mapping[str, Tensor]:
        return self.views.masters()

    def gradients(self) -> Mapping[str, Tensor]:
        # ZeRO hands Muon's optimizer the finished update in place of a gradient.
        return {} if self.spec.optimizer == "muon" else self.views.gradients()

    def optimizer_state(self) -> Mapping[str, Mapping[str, Tensor]]:
        return {slot: self.views.optimizer_slot(slot) for slot in self.spec.algorithm.slots}

    def loss_scale(self) -> float:
        return loss_scale(self.engine)

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        for name, mask in masks.items():
            self.model.get_buffer(f"{name}_mask").copy_(mask)

    def masks(self) -> Mapping[str, Tensor]:
        return self.views.masks()

    def save(self, root: Path, progress: Progress) -> Path:
        return checkpoints.save(self.engine, root, progress)

    def load(self, path: Path, weights_only: bool) -> Progress:
        return checkpoints.load(self.engine, path, weights_only)

    def checkpoints(self, root: Path) -> Sequence[Path]:
        latest = [checkpoints.latest(root)] if (root / "latest").exists() else []
        found = [
            *(path for path in root.iterdir() if path.is_dir() and path not in latest),
            *latest,
        ]
        torch.distributed.barrier()  # so that no rank starts to save while another lists
        return found

    def plain_weights(self, checkpoint: Path) -> Mapping[str, Tensor]:
        is_split = self.engine.pipeline_parallelism or "tensor_parallel" in self.config
        if self.engine.zero_optimization() and not is_split:
            return checkpoints.join_shards(checkpoint) if self.context.rank == 0 else {}
        return super().plain_weights(checkpoint)

    def export(self, folder: Path) -> None:
        checkpoints.export(self.engine, self.model, folder)

    def activity(self) -> Mapping[str, int]:
        found = {}
        has_trained = self.buckets + self.most_buckets > 0 or self.engine.micro_steps > 0
        if self.has_buckets and has_trained:
            found["reducing in several buckets"] = max(0, max(self.most_buckets, self.buckets) - 1)
        if self.engine.zero_optimization_stage() == 3:
            found["releasing parameters"] = sum(p.numel() == 0 for p in self.model.parameters())
        if isinstance(self.views, autotp.SplitViews):
            found["tensor parallelism"] = self.views.split()
        return found

    def notes(self) -> Sequence[str]:
        on_cpu = [runtime.CPU_SUBSTITUTIONS] * (self.engine.device.type == "cpu")
        strides = ["the plugin made a parameter contiguous, since DeepSpeed raises on any other"]
        return on_cpu + [runtime.TF32_STAYS_ON] * self.numerics.tf32 + strides * self.had_strides

    def peak_memory(self) -> int | None:
        accelerator = self.deepspeed.get_accelerator()
        return None if self.engine.device.type == "cpu" else int(accelerator.max_memory_allocated())

    def memory_in_use(self) -> int | None:
        accelerator = self.deepspeed.get_accelerator()
        return None if self.engine.device.type == "cpu" else int(accelerator.memory_allocated())

    def synchronize(self) -> None:
        self.deepspeed.get_accelerator().synchronize()

    def close(self) -> None:
        self.engine.destroy()
        if "activation_checkpointing" in self.config:  # its settings are the process's
            self.deepspeed.checkpointing.configure(None)
        runtime.forget_groups(self.deepspeed)
