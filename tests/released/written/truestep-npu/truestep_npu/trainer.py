"""Trains on the device. This runs in the worker, in the interpreter of --target-python."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch
import truestep
from truestep import Backend, Batch, Context, Progress, RunSpec, Site, Trainer


class NpuTrainer(Trainer):
    @classmethod
    def backend(cls, site: Site) -> Backend:
        # Find your SDK and device here, or raise truestep.SetupError with the cure.
        return Backend("template", False, "plain PyTorch on the CPU: no npu device ran")

    def __init__(self, model: torch.nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        # Put the model on your device, and build your stack's optimizer.
        groups = truestep.parameter_groups(model, spec)
        if spec.optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps)
        else:
            momentum = spec.momentum if spec.optimizer == "momentum" else 0.0
            self.optimizer = torch.optim.SGD(groups, lr=spec.rate, momentum=momentum)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, spec.rate_factor)
        self.parts = {"model": model, "optimizer": self.optimizer, "schedule": self.schedule}
        # Declare how your arithmetic differs from PyTorch's in fp32.
        self.numerics = truestep.Numerics(gradients_clipped=True)

    def step(self, batch: Batch) -> float:
        self.optimizer.zero_grad()
        micro_batches, total = batch.micro_batches(), 0.0
        for inputs in micro_batches:
            loss = self.model(inputs) / len(micro_batches)
            loss.backward()
            total += loss.item()
        if self.spec.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.spec.clip)
        self.optimizer.step()
        self.schedule.step()
        return total

    def weights(self) -> dict[str, torch.Tensor]:
        return self.model.state_dict()

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    def save(self, root: Path, progress: Progress) -> Path:
        # Use your stack's own checkpoint code here and in load, since that is on trial.
        path = truestep.new_checkpoint_folder(root, progress.step)
        path.mkdir()
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state.update(random=torch.get_rng_state(), progress=dataclasses.asdict(progress))
        torch.save(state, path / "state.pt")
        return path

    def load(self, path: Path, weights_only: bool) -> Progress:
        state = torch.load(path / "state.pt")
        for name in ["model"] if weights_only else self.parts:
            self.parts[name].load_state_dict(state[name])
        if weights_only:
            return Progress()
        torch.set_rng_state(state["random"])
        return Progress(**state["progress"])
