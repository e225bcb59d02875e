"""A plain PyTorch training loop, as a truestep trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import platform
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import prune

import truestep
from truestep import Backend, Batch, Context, Progress, RunSpec, Trainer
from truestep_torch import memory, old_half, optimizers, schedules
from truestep_torch.lamb import Lamb
from truestep_torch.strategy import require_torch, strategy_for


class TorchTrainer(Trainer):
    device = torch.device("cpu")
    tf32 = has_forced_tf32 = tied_again = False

    @classmethod
    def backend(cls, site: truestep.Site) -> Backend:
        cls.check_compiler(site)
        notice = f"; {old_half.NOTICE}" if old_half.is_needed(cls.device) else ""
        return Backend("cpu", True, f"the CPU ({platform.machine()}){notice}")

    @classmethod
    def check_compiler(cls, site: truestep.Site) -> None:
        import_named(site.options)
        if "compile" in site.data and (name := site.options.get("compiler")):
            with contextlib.suppress(truestep.Unsupported):  # which each of its cases will say
                strategy_for("compile").find_backend(name)  # type: ignore[attr-defined]

    def __init__(self, model: nn.Module, spec: RunSpec, context: Context) -> None:
        self.tied_again = _move(model, self.device)
        super().__init__(model, spec, context)
        truestep.set_tf32(self.tf32)  # for every run, since the worker stays warm
        self.has_forced_tf32 = bool(truestep.tf32_override()) and truestep.uses_tf32(self.device)
        self.scaler = self.build_scaler()
        self.strategy = strategy_for(context.config)(model, spec, context, self.device)
        self.numerics, self.repeat_with = self.strategy.numerics, self.strategy.repeat_with
        if self.tf32 or self.has_forced_tf32:
            self.numerics = dataclasses.replace(self.numerics, tf32=True)
        self.uses_dcp = self.strategy.checkpoint_format == "dcp"
        if self.uses_dcp:
            require_torch((2, 6), "this use of torch.distributed.checkpoint")
        self.parameters = dict(model.named_parameters())
        self.optimizer = self.build_optimizer()
        self.schedule = schedules.build(self.optimizer, spec)
        if spec.variant("scheduler"):
            factors = schedules.rate_factors(spec)
            self.numerics = dataclasses.replace(self.numerics, rate_factors=factors)
        self.last_gradients: dict[str, Tensor] = {}

    def build_optimizer(self) -> torch.optim.Optimizer:
        build = self.spec.algorithm.pick(self.optimizer_builders())
        optimizers.require_kernel(self.spec, build, next(self.model.parameters()))
        return build(truestep.parameter_groups(self.model, self.spec))

    def optimizer_builders(self) -> dict[str, Callable[..., torch.optim.Optimizer]]:
        """By name; each is called with the parameter groups. A subclass can add to them."""
        return {**optimizers.builders(self.spec), "lamb": self._build_lamb}

    def _build_lamb(self, groups: Any) -> Lamb:
        given = {self.parameters[n]: mask for n, mask in self.context.momentum_masks.items()}
        masks = {p: self.strategy.placed_like(p, mask) for p, mask in given.items()}
        return Lamb(groups, self.spec.betas, self.spec.eps, masks)  # type: ignore[arg-type]

    def build_scaler(self) -> Any:
        spec = self.spec
        scaler: Any = torch.cuda.amp.GradScaler
        if old_half.is_needed(self.device):
            scaler = old_half.Scaler
        elif hasattr(torch.amp, "GradScaler"):
            scaler = functools.partial(torch.amp.GradScaler, self.device.type)
        return scaler(
            init_scale=spec.first_loss_scale,
            growth_interval=spec.scale_growth_steps if spec.loss_scaling == "dynamic" else 2**30,
            enabled=spec.loss_scaling != "none",
        )

    def step(self, batch: Batch) -> float:
        self.optimizer.zero_grad()
        loss = self.accumulate(batch.micro_batches(self.context.replica))
        self.scaler.unscale_(self.optimizer)
        if self.context.observed:
            with_gradient = {n: p.grad for n, p in self.parameters.items() if p.grad is not None}
            self.last_gradients = {name: grad.clone() for name, grad in with_gradient.items()}
        if self.spec.clip is not None:
            self.strategy.clip(self.spec.clip)
        scale = self.loss_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        overflowed = self.loss_scale() < scale
        if (self.spec.schedule != "constant" or self.numerics.rate_factors) and not overflowed:
            self.schedule.step()
        return loss

    def accumulate(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> float:
        if (mean := self.strategy.run_passes(micro_batches)) is not None:
            return mean
        losses = []
        for turn, (inputs, share) in enumerate(zip(micro_batches, self.shares(micro_batches)), 1):
            with self.reducing(turn == len(micro_batches)):
                loss = self.forward(inputs) * share
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return float(sum(losses[1:], losses[0]))  # one wait for the device

    def shares(self, micro_batches: Sequence[Mapping[str, Tensor]]) -> list[float]:
        if self.spec.weighting == "equal":
            return [1 / len(micro_batches)] * len(micro_batches)
        counts = [self.context.workload.tokens(inputs) for inputs in micro_batches]
        total = torch.tensor(sum(counts), device=self.device)
        if self.context.ranks > 1:
            dist.all_reduce(total)
        # The gradients will be averaged over the ranks, where these shares want a sum.
        return [count * self.context.ranks / int(total) for count in counts]

    def reducing(self, now: bool) -> ContextManager[Any]:
        return self.strategy.reducing(now)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if self.device.type != "cpu":
            inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        if not self.numerics.autocast:
            return self.strategy.forward(inputs)
        with self.strategy.autocast():
            return self.strategy.forward(inputs)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        self.model.eval()
        micro_batches = batch.micro_batches(self.context.replica)
        losses = [float(self.forward(inputs)) for inputs in micro_batches]
        self.model.train()
        return sum(losses) / len(losses)

    def weights(self) -> Mapping[str, Tensor]:
        return truestep.apply_pruning(self.strategy.whole(self.model.state_dict()))

    def gradients(self) -> Mapping[str, Tensor]:
        return self.strategy.whole(self.last_gradients)

    def optimizer_state(self) -> Mapping[str, Mapping[str, Tensor]]:
        slots: dict[str, dict[str, Tensor]] = {}
        for name, parameter in self.parameters.items():
            for slot, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    slots.setdefault(slot, {})[name] = value
        return {slot: self.strategy.whole(tensors) for slot, tensors in slots.items()}

    def loss_scale(self) -> float:
        return float(self.scaler.get_scale())

    def prune(self, masks: Mapping[str, Tensor]) -> None:
        for name, mask in masks.items():
            module, _, attribute = name.rpartition(".")
            prune.custom_from_mask(
                self.model.get_submodule(module), attribute, mask.to(self.device)
            )

    def masks(self) -> Mapping[str, Tensor]:
        buffers = dict(self.model.named_buffers())
        on_momentum = getattr(self.optimizer, "masks", {})
        found = {
            name: buffers.get(f"{name}_mask", on_momentum.get(parameter))
            for name, parameter in self.parameters.items()
        }
        return self.strategy.whole(
            {n: mask.bool() for n, mask in found.items() if mask is not None}
        )

    def parts(self) -> dict[str, Any]:
        """What `torch.save` stores."""
        parts = {"schedule": self.schedule, "scaler": self.scaler}
        return (
            parts if self.uses_dcp else {"model": self.model, "optimizer": self.optimizer, **parts}
        )

    def random_state(self) -> dict[str, Tensor]:
        return {"cpu": torch.get_rng_state()}

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        torch.set_rng_state(state["cpu"])

    def save(self, root: Path, progress: Progress) -> Path:
        folder = truestep.new_checkpoint_folder(root, progress.step)
        self.barrier()  # every rank must choose the name before any makes the folder
        folder.mkdir(exist_ok=True)
        torch.save(self.random_state(), folder / f"random{self.context.rank}.pt")
        if self.uses_dcp:
            self.strategy.save(folder, self.optimizer)
        if self.context.rank == 0:
            state = {name: part.state_dict() for name, part in self.parts().items()}
            torch.save({**state, "progress": dataclasses.asdict(progress)}, folder / "state.pt")
        self.barrier()
        return folder

    def load(self, path: Path, weights_only: bool) -> Progress:
        if self.uses_dcp:
            self.strategy.load(path, None if weights_only else self.optimizer)
        # Through the CPU, so that a device that cannot load fails only its case of the traps.
        state = torch.load(path / "state.pt", map_location="cpu")
        for name, part in self.parts().items():
            if name == "model" or not weights_only:
                part.load_state_dict(state[name])
        if weights_only:
            return Progress()
        self.set_random_state(torch.load(path / f"random{self.context.rank}.pt"))
        return Progress(**state["progress"])

    def checkpoints(self, root: Path) -> Sequence[Path]:
        return truestep.numbered_checkpoints(root)

    def export(self, folder: Path) -> None:
        weights = self.strategy.whole(self.model.state_dict())
        if self.context.rank == 0:
            self.model.save_pretrained(folder, state_dict=weights)  # type: ignore[operator]

    def activity(self) -> Mapping[str, int]:
        return self.strategy.activity()

    def notes(self) -> Sequence[str]:
        forced = f"{truestep.tf32_override()} keeps TF32 on, so fp32 is judged within its limits"
        tied = f"the plugin tied weights again, which .to({self.device.type!r}) had untied"
        notes = [forced] * (self.has_forced_tf32 and not self.tf32)
        return [*notes, *[tied] * self.tied_again, *self.strategy.notes]

    @classmethod
    def counts_recompute(cls, config: str) -> bool:
        return config == "compile"  # a hook would break the graph

    def memory_in_use(self) -> int | None:
        return memory.of_live_tensors(self.device)

    def close(self) -> None:
        self.strategy.close()

    def barrier(self) -> None:
        if self.context.ranks > 1:
            dist.barrier()


def import_named(options: Mapping[str, str]) -> list[ModuleType]:
    """The modules that add a device, a process group or a compiler to torch."""
    names = (name.strip() for name in options.get("import", "").split(","))
    return [truestep.import_users(name) for name in names if name]


def _move(model: nn.Module, device: torch.device) -> bool:
    """Whether `to` untied parameters. They are tied again, and the traps report the fault."""
    first: dict[Tensor, str] = {}
    named = list(model.named_parameters(remove_duplicate=False))
    ties = {name: first[weight] for name, weight in named if first.setdefault(weight, name) != name}
    model.to(device)
    untied = {n: o for n, o in ties.items() if model.get_parameter(n) is not model.get_parameter(o)}
    for name, other in untied.items():
        owner, _, short = name.rpartition(".")
        setattr(model.get_submodule(owner), short, model.get_parameter(other))
    return bool(untied)
