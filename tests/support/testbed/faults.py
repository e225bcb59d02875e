"""Plain PyTorch, with the fault that the configuration names."""

import copy
import dataclasses
import functools
import shutil

import torch
from torch.utils.checkpoint import checkpoint

from truestep import Progress
from truestep_torch.trainer import TorchTrainer

from .catalog import ON_RANKS
from .kernels import softmax_without_a_mask, wrong_kernels
from .odd import Appliance

_SPEC_FAULTS = {
    "beta2": {"betas": (0.85, 0.999)},
    "eps": {"eps": 1e-8},
    "decay": {"weight_decay": 0.5},
    "unclipped": {"clip": None},
    "equal_shares": {"weighting": "equal"},
    "recompute_off": {"recompute": False},
    "new_dropout": {"recompute": False},
}
_LOST_PARTS = {"optimizer_lost": "optimizer", "schedule_lost": "schedule", "scale_lost": "scaler"}


def _faulty_dropout(fault, rate, hidden):
    masks = [(torch.rand(hidden.shape) >= rate) / (1 - rate) for _ in range(2)]
    if fault == "dropout_redrawn":
        return hidden.detach() * masks[0] + (hidden - hidden.detach()) * masks[1]
    return hidden * masks[0] * (1 - rate if fault == "dropout_unscaled" else 1)


class Faulty(TorchTrainer):
    def __init__(self, model, spec, context):
        self.fault, self.turn = context.config, 0
        if self.fault == "reinitialised":
            torch.nn.init.normal_(model.positions.weight)
        if self.fault == "untied":
            model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
        if self.fault == "new_dropout" and spec.recompute:
            for block in model.blocks:
                block.forward = functools.partial(
                    checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
                )
        if self.fault.startswith("dropout_"):
            for layer in model.modules():
                if isinstance(layer, torch.nn.Dropout):
                    layer.forward = functools.partial(_faulty_dropout, self.fault, layer.p)
        if self.fault == "stale_export":
            self.at_start = copy.deepcopy(model)
        if self.fault == "stale_buffers":
            for norm in (block.norm for block in model.blocks[:1]):
                norm.register_forward_hook(lambda m, *_: m.running_var.data.fill_(1).sum() and None)
        config = "ddp" if self.fault in ON_RANKS else "eager"
        changed = spec.replace(**_SPEC_FAULTS.get(self.fault, {}))
        super().__init__(model, changed, dataclasses.replace(context, config=config))

    def run(self, batches, after_step):
        with wrong_kernels(*["silu_backward", "expm1"] * (self.fault == "wrong_kernels")):
            super().run(batches, after_step)

    def reducing(self, now):
        return super().reducing(now and self.fault != "drifting")

    def forward(self, inputs):
        if self.fault == "one_mask":
            torch.manual_seed(self.turn)
        return self.model(inputs) if self.fault == "no_autocast" else super().forward(inputs)

    def accumulate(self, micro_batches):
        self.turn += 1
        if self.fault == "reseeded":
            torch.manual_seed(0)
        loss = super().accumulate(micro_batches)
        kept = {"dropped": micro_batches[::2], "last_only": micro_batches[-1:]}.get(self.fault)
        if kept:
            self.optimizer.zero_grad()
            for inputs in kept:
                (self.model(inputs) / len(micro_batches)).backward()
        factor = {"summed": len(micro_batches), "one_percent": 1.01, "ten_percent": 1.1}
        factor["late"] = 0.5 if self.turn == 20 else 1
        factor["shy"] = 1 if self.context.observed else 1.01
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                parameter.grad *= factor.get(self.fault, 1)
        if self.fault == "norm_lost":
            self.model.blocks[1].mlp_norm.weight.grad.zero_()
        if self.fault == "not_a_number":
            self.model.norm.bias.grad[0] = float("nan")
        return loss

    def step(self, batch):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        loss = super().step(batch)
        if self.fault == "stuck_rate":
            for group, rate in zip(self.optimizer.param_groups, rates):
                group["lr"] = rate
        if self.fault == "stuck_scale":
            self.scaler.update(self.spec.loss_scale)
        return loss

    def gradients(self):
        return {} if self.fault == "no_gradients" else super().gradients()

    def weights(self):
        prefix = "module." if self.fault == "renamed" else ""
        return {prefix + name: tensor for name, tensor in super().weights().items()}

    def evaluate(self, batch):
        if self.fault == "leaky_attention":
            with wrong_kernels(_softmax=softmax_without_a_mask):
                return super().evaluate(batch)
        if self.fault == "evaluates_training":
            return sum(self.model(micro).item() for micro in batch.micro_batches()) / 3
        loss = super().evaluate(batch)
        self.model.train(self.fault != "stays_evaluating")
        return loss

    def prune(self, masks):
        if self.fault != "masked_once":
            return super().prune(masks)
        for name, mask in masks.items():
            self.parameters[name].data *= mask

    def save(self, root, progress):
        if self.fault == "overwrites":
            shutil.rmtree(root / f"step_{progress.step}", ignore_errors=True)
        folder = super().save(root, progress)
        if self.fault == "save_draws":
            torch.rand(1)
        if self.fault == "save_decays":
            self.model.head.bias.data *= 0.999
        if self.fault == "save_fills_masks":
            for name in self.masks():
                self.model.get_buffer(f"{name}_mask").fill_(1)
        torch.save(dict(self.masks()), folder / "masks.pt")
        if self.fault == "ranks_apart" and self.context.rank:
            return folder.with_name(f"{folder.name}.1")
        return folder

    def load(self, path, weights_only):
        if self.fault == "not_strict" and weights_only:
            self.model.load_state_dict(torch.load(path / "state.pt")["model"], strict=False)
            return Progress()
        if self.fault == "forgiving" and not (path / "state.pt").exists():
            return Progress()
        if self.fault == "random_skipped" and not (path / "random0.pt").exists():
            torch.save(self.random_state(), path / "random0.pt")
        if self.fault == "follows_latest" and weights_only:
            path = self.checkpoints(path.parent)[-1]
        fault = self.fault
        part = self.parts().get(_LOST_PARTS.get(fault))
        if fault == "keeps_old_state" and self.optimizer.state:
            part = self.optimizer
        part_before = part and copy.deepcopy(part.state_dict())
        model_before = copy.deepcopy(self.model.state_dict())
        random_before = torch.get_rng_state()
        progress = super().load(path, weights_only)
        if fault == "loads_everything":
            super().load(path, weights_only=False)
        if part:
            part.load_state_dict(part_before)
        if fault == "random_lost":
            torch.set_rng_state(random_before)
        marker = {"frozen_lost": "frozen", "mask_lost": "_mask", "loads_nothing": ""}.get(fault)
        if marker is not None:
            lost = {name: tensor for name, tensor in model_before.items() if marker in name}
            self.model.load_state_dict(lost, strict=False)
        if fault == "saved_mask_wins":
            saved = torch.load(path / "masks.pt")
            self.optimizer.masks = {self.parameters[name]: mask for name, mask in saved.items()}
        return dataclasses.replace(progress, position=0) if fault == "position_lost" else progress

    def checkpoints(self, root):
        found = super().checkpoints(root)
        return sorted(found) if self.fault == "text_order" else found

    def export(self, folder):
        (self.at_start if self.fault == "stale_export" else self.model).save_pretrained(folder)


class ForgetfulDdp(TorchTrainer):
    def load(self, path, weights_only):
        progress = super().load(path, weights_only)
        self.optimizer.state.clear()
        return progress


class HalfReader(Appliance):
    @classmethod
    def read_plain(cls, file):
        return {name: tensor.half() for name, tensor in super().read_plain(file).items()}
