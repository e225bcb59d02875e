"""Healthy targets that are unlike plain PyTorch, and one that breaks down."""

import ctypes
import dataclasses
import hashlib
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch

import truestep
from truestep_torch.trainer import TorchTrainer


class Jittery(TorchTrainer):
    """Every gradient is off by a rounding error that differs from run to run, as with atomics."""

    def accumulate(self, micro_batches):
        loss = super().accumulate(micro_batches)
        generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                wobble = torch.randint(-1, 2, parameter.shape, generator=generator)
                parameter.grad *= 1 + wobble * 2.0**-23
        return loss


class WideFrozen(TorchTrainer):
    """Shows its trained weights in 16 bits, and leaves the frozen ones as they were given."""

    def __init__(self, model, spec, context):
        super().__init__(model, spec, context)
        self.numerics = dataclasses.replace(self.numerics, storage=spec.precision)

    def master_weights(self):
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    def weights(self):
        dtype = truestep.DTYPES[self.spec.precision]
        return {**super().weights(), **{n: p.to(dtype) for n, p in self.master_weights().items()}}


class LateMean(TorchTrainer):
    """Sums the micro-batches' bf16 gradients in fp32, and only then divides."""

    def __init__(self, model, spec, context):
        super().__init__(model, spec.replace(precision="fp32"), context)
        self.numerics = truestep.Numerics(storage=spec.precision, compute=spec.precision)
        self.dtype = truestep.DTYPES[spec.precision]

    def accumulate(self, micro_batches):
        losses = [
            torch.func.functional_call(self.model, self.weights(), (m,)) for m in micro_batches
        ]
        for loss in losses:
            loss.backward()
        for parameter in self.parameters.values():
            parameter.grad /= len(losses)
        return sum(loss.item() for loss in losses) / len(losses)

    def master_weights(self):
        return self.parameters

    def weights(self):
        return {name: master.to(self.dtype) for name, master in self.parameters.items()}


class Appliance(truestep.Trainer):
    """Takes all its batches at once, and hands back only weights and some of the losses."""

    @classmethod
    def backend(cls, site):
        versions = {"cwd": os.getcwd(), "marker": os.environ.get("TESTBED_MARKER", "absent")}
        return truestep.Backend("stand_in", False, "a stand-in for an appliance", versions)

    def __init__(self, model, spec, context):
        super().__init__(model.to(truestep.DTYPES[spec.precision]), spec, context)
        narrow = dict.fromkeys(
            ("storage", "buffers", "compute", "accumulation", "optimizer", "clip_norm"),
            spec.precision,
        )
        self.numerics = truestep.Numerics(**narrow)
        groups = truestep.parameter_groups(model, spec)
        if spec.optimizer == "adamw":
            betas = (spec.betas[0], 0.999) if context.config == "beta2" else spec.betas
            self.optimizer = torch.optim.AdamW(groups, betas=betas, eps=spec.eps)
        else:
            momentum = spec.momentum * (spec.optimizer == "momentum")
            self.optimizer = torch.optim.SGD(groups, momentum=momentum)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, spec.rate_factor)
        self.shown = None

    def run(self, batches, after_step):
        results = [(self._train(batch), self._copy_of_weights()) for batch in batches]
        for batch, (loss, self.shown) in zip(batches, results):
            after_step(None if batch.index % 2 else loss)
        self.shown = None

    def _train(self, batch):
        self.optimizer.zero_grad()
        losses = [self.model(micro) for micro in batch.micro_batches()]
        for loss in losses:
            (loss if self.context.config == "summed" else loss / len(losses)).backward()
        if self.spec.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.spec.clip)
        self.optimizer.step()
        self.schedule.step()
        return sum(loss.item() for loss in losses) / len(losses)

    def _copy_of_weights(self):
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def weights(self):
        return self.shown or self.model.state_dict()

    def save(self, root, progress):
        path = root / f"{progress.step}.pt"
        parts = [part.state_dict() for part in (self.model, self.optimizer, self.schedule)]
        torch.save([*parts, torch.get_rng_state(), dataclasses.astuple(progress)], path)
        return path

    def load(self, path, weights_only):
        model, optimizer, schedule, random_state, progress = torch.load(path)
        self.model.load_state_dict(model)
        if weights_only:
            return truestep.Progress()
        self.optimizer.load_state_dict(optimizer)
        self.schedule.load_state_dict(schedule)
        torch.set_rng_state(random_state)
        return truestep.Progress(*progress)


class Careful(TorchTrainer):
    def save(self, root, progress):
        (drafts := root / "drafts").mkdir(exist_ok=True)
        draft = super().save(drafts, progress)
        (draft / "sum").write_text(self._sum(draft))
        return draft.rename(truestep.new_checkpoint_folder(root, progress.step))

    def load(self, path, weights_only):
        if (path / "sum").read_text() != self._sum(path):
            raise ValueError("the checksum is wrong")
        return super().load(path, weights_only)

    def _sum(self, folder):
        return hashlib.sha256(
            b"".join(map(Path.read_bytes, sorted(folder.glob("*.pt"))))
        ).hexdigest()


class Hiding(Careful):
    """Hides an error, and crashes once it has answered, as HDF5 does after a failed write."""

    is_unsound = False

    def save(self, root, progress):
        try:
            return super().save(root, progress)
        except (OSError, RuntimeError):
            self.is_unsound = True
            return truestep.new_checkpoint_folder(root, progress.step)

    def load(self, path, weights_only):
        try:
            return super().load(path, weights_only)
        except (OSError, ValueError):
            self.is_unsound = True
            return truestep.Progress()

    def close(self):
        if self.is_unsound:
            ctypes.string_at(0)
        super().close()


class Fragile(TorchTrainer):
    def __init__(self, model, spec, context):
        self.weakness = context.config.replace("rank_", "")
        config = "ddp" if context.ranks > 1 else "eager"
        super().__init__(model, spec, dataclasses.replace(context, config=config))

    def step(self, batch):
        if self.spec.workload == "awkward" and self.context.rank == self.context.ranks - 1:
            print("the last words of the device", file=sys.stderr)
            if self.weakness == "crash":
                ctypes.string_at(0)
            if self.weakness == "hang":
                time.sleep(600)
            if self.weakness == "raises":
                raise RuntimeError("tile 7 is on fire")
            while self.weakness == "flood":
                os.write(1, b"\x1b[2J\xff" * (1 << 20))
            if self.weakness in ("garbage", "wrong_reply"):
                (request,) = Path().glob("*.request")
                junk = b"\xff\x00{" if self.weakness == "garbage" else b'{"result": [7]}'
                Path("draft").write_bytes(junk)
                Path("draft").rename(f"{request.stem}.reply.0")
                time.sleep(600)
            if self.weakness == "memory":
                resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
                torch.empty(1 << 40)
            if self.weakness == "stuck":
                subprocess.Popen(["sleep", "600"])
                Path("stuck").touch()
                ctypes.PyDLL(None).sleep(600)  # with the GIL held, so no thread can end it
            if self.weakness == "slow_compile" and batch.index == 0:
                with self.context.compiling():
                    time.sleep(9)
        return super().step(batch)
