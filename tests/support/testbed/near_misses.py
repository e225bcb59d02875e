"""Plain PyTorch with an algorithm that is nearly the right one, as the configuration names it."""

import dataclasses
from unittest import mock

import torch

import truestep
from truestep_torch.trainer import TorchTrainer

_OTHER_CLIPS = {
    "clip_each": lambda tensors, most, clip=torch.nn.utils.clip_grad_norm_: [
        clip(tensor, most) for tensor in tensors
    ],
    "clip_values": torch.nn.utils.clip_grad_value_,
}


class HandWrittenAdam(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                self.update(weight, self.state[weight], **group)

    def update(self, weight, state, lr, betas, eps, weight_decay, **_):
        count = state["step"] = state.get("step", torch.zeros(())) + 1
        first = state.setdefault("exp_avg", torch.zeros_like(weight))
        second = state.setdefault("exp_avg_sq", torch.zeros_like(weight))
        first.lerp_(weight.grad, 1 - betas[0])
        second.lerp_(weight.grad**2, 1 - betas[1])
        if self.slip != "uncorrected":
            first, second = first / (1 - betas[0] ** count), second / (1 - betas[1] ** count)
        root = (second + eps).sqrt() if self.slip == "eps_inside" else second.sqrt() + eps
        kept = 1 - lr * weight_decay
        weight.mul_(kept).sub_(lr * first / root * (kept if self.slip == "late_decay" else 1))


class NearMiss(TorchTrainer):
    def __init__(self, model, spec, context):
        self.slip, self.earlier = context.config, {}
        super().__init__(model, spec, dataclasses.replace(context, config="eager"))
        if self.slip in ("group_starts_early", "curve_ignored"):
            curve = (0.0, *map(spec.rate_factor, range(1, 32)))
            self.numerics = dataclasses.replace(self.numerics, rate_factors=curve)
        if self.slip == "group_starts_early":
            self.optimizer.param_groups[0]["lr"] = 0.0
        if self.slip == "curve_ignored":
            self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: 1.0)

    def build_optimizer(self):
        spec, groups = self.spec, truestep.parameter_groups(self.model, self.spec)
        if self.slip in ("nesterov", "averaged"):
            settings = {"nesterov": True} if self.slip == "nesterov" else {"dampening": 0.8}
            optimizer = torch.optim.SGD(groups, momentum=spec.momentum, **settings)
            for weight in self.model.parameters() if self.slip == "averaged" else ():
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            return optimizer
        if self.slip in ("uncorrected", "eps_inside", "late_decay"):
            optimizer = HandWrittenAdam(groups, betas=spec.betas, eps=spec.eps)
            optimizer.slip = self.slip
            return optimizer
        if self.slip in ("coupled", "amsgrad", "no_trust"):
            kind = torch.optim.Adam if self.slip == "coupled" else torch.optim.AdamW
            return kind(groups, betas=spec.betas, eps=spec.eps, amsgrad=self.slip == "amsgrad")
        return super().build_optimizer()

    def accumulate(self, micro_batches):
        loss = super().accumulate(micro_batches)
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        earlier, self.earlier = self.earlier, {name: g.clone() for name, g in gradients.items()}
        for name, gradient in gradients.items():
            if self.slip == "stale":
                gradient.copy_(earlier.get(name, gradient))
            if self.slip == "uncleared" and name in earlier:
                gradient.add_(earlier[name], alpha=0.01)
            if self.slip == "tail" and gradient.ndim == 2:
                gradient[-1, -1] = 1.0
            if self.slip == "element" and name == "tokens.weight":
                gradient[2, 5] += 0.1
        return loss * (1.01 if self.slip == "misreported" else 1)

    def step(self, batch):
        clip, scale = torch.nn.utils.clip_grad_norm_, self.loss_scale()
        clips = {**_OTHER_CLIPS, "clip_scaled": lambda tensors, most: clip(tensors, most / scale)}
        with mock.patch.object(torch.nn.utils, "clip_grad_norm_", clips.get(self.slip, clip)):
            loss = super().step(batch)
        if self.slip == "counts_overflow" and self.loss_scale() < scale:
            self.schedule.step()
        for weight in self.parameters.values() if self.slip == "no_masters" else ():
            weight.data.copy_(weight.data.bfloat16())
        return loss

    def load(self, path, weights_only):
        progress = super().load(path, weights_only)
        for state in self.optimizer.state.values():
            if self.slip == "count_lost":
                state["step"].zero_()
            if self.slip == "narrow_moments":
                state["exp_avg"].copy_(state["exp_avg"].bfloat16())
        return progress
