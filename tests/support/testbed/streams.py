"""Stacks that keep their random state in different ways, and ranks with paths of their own."""

import contextlib
import dataclasses
import os

import torch

from truestep import Progress, new_checkpoint_folder
from truestep_torch.trainer import TorchTrainer


class OwnStream(TorchTrainer):
    """Beside its small random-state file lie many that no load needs."""

    def __init__(self, model, spec, context):
        super().__init__(model, spec, dataclasses.replace(context, config="eager"))
        self.way = context.config
        seed = int.from_bytes(os.urandom(4), "big") if self.way == "unseeded" else context.seed
        self.stream = torch.Generator().manual_seed(seed).get_state()

    def step(self, batch):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.stream)
            loss = super().step(batch)
            self.stream = torch.get_rng_state()
        return loss

    def save(self, root, progress):
        folder = super().save(root, progress)
        if self.way != "unseeded":
            torch.save(self.stream, folder / "device.bin")
        for name in "abc":
            (folder / f"{name}.log").write_text("words " * 5000)
        return folder

    def load(self, path, weights_only):
        with contextlib.suppress(*([] if self.way == "strict" else [Exception])):
            self.stream = torch.load(path / "device.bin")
        return super().load(path, weights_only)


class Accelerated(TorchTrainer):
    def __init__(self, model, spec, context):
        from accelerate import Accelerator

        super().__init__(model, spec, dataclasses.replace(context, config="eager"))
        self.accelerator = Accelerator(cpu=True)
        self.accelerator.prepare(self.model, self.optimizer, self.schedule)

    def save(self, root, progress):
        folder = new_checkpoint_folder(root, progress.step)
        self.accelerator.save_state(str(folder), safe_serialization=False)
        torch.save(dataclasses.asdict(progress), folder / "progress.pt")
        return folder

    def load(self, path, weights_only):
        self.accelerator.load_state(str(path))
        return Progress(**torch.load(path / "progress.pt"))


class OwnPaths(TorchTrainer):
    def __init__(self, model, spec, context):
        super().__init__(model, spec, dataclasses.replace(context, config="ddp"))
        self.is_numbered = context.config == "numbered"

    def save(self, root, progress):
        folder, rank = super().save(root, progress), self.context.rank
        return folder / (f"random{rank}.pt" if self.is_numbered or rank else "state.pt")

    def load(self, path, weights_only):
        return super().load(path.parent, weights_only)
