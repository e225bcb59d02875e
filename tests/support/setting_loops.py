"""A small loop with its settings right, or with one mistake in them."""

import copy

import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

STEPS = 100


class Stacks:
    """A schedule that does not derive from torch's, as DeepSpeed's do not."""

    def __init__(self, optimizer):
        self.optimizer, self.done = optimizer, 0

    def get_last_lr(self):
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self):
        self.done += 1
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 / (1 + min(self.done, 400))


class Library:
    def clip_grad_norm_(self, parameters, max_norm):
        if weights := list(parameters):
            nn.utils.clip_grad_norm_(weights, max_norm)


def schedule_for(optimizer, flags):
    if "stacks" in flags:
        return Stacks(optimizer)
    if "epochs_long" in flags:
        return schedules.CosineAnnealingLR(optimizer, 10)
    if "decays" in flags:
        return schedules.StepLR(optimizer, 2, 0.1)
    if "restarts" in flags:
        return schedules.CosineAnnealingWarmRestarts(optimizer, 10)
    if "cycles" in flags:
        return schedules.CyclicLR(optimizer, 0.001, 0.01, 5, cycle_momentum=False)
    if "one_cycle" in flags:
        return schedules.OneCycleLR(optimizer, 0.01, STEPS)
    if "plateau" in flags:
        return schedules.ReduceLROnPlateau(optimizer)
    if "in_sequence" in flags:
        first = schedules.LinearLR(optimizer, 0.1, total_iters=10)
        return schedules.SequentialLR(
            optimizer, [first, schedules.CosineAnnealingLR(optimizer, 90)], [10]
        )
    warm = 20_000 if "long_warmup" in flags else 10
    end = warm + 90 * (2 if "doubled" in flags else 1)
    return schedules.LambdaLR(optimizer, lambda n: min((n + 1) / warm, max(end - n, 0) / 90, 1))


def model_for(flags):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.LayerNorm(4))
    if "grown" in flags:
        model[0] = nn.Embedding(12, 4)
    if "loaded" in flags:
        model.load_state_dict(model.state_dict())
    model[0].requires_grad_("frozen" not in flags)
    return model


def train(*flags):
    torch.manual_seed(0)
    model = model_for(flags)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    extra = {"misspelt": {"weight_decay_rate": 0.0}, "notes": {"lr_scale": 0.5, "name": "all"}}
    options = {key: value for flag in flags for key, value in extra.get(flag, {}).items()}
    optimizer = torch.optim.AdamW([{"params": weights, **options}], 0.01)
    schedule = schedule_for(optimizer, flags)
    second = schedules.LambdaLR(optimizer, lambda n: 0.99**n) if "second" in flags else None
    if "rebuilt" in flags:
        optimizer = torch.optim.AdamW(weights, 0.01)
    if "attribute" in flags:
        optimizer.lr = 0.5
    clipped = iter(weights) if "generator" in flags else weights
    clipped = list(copy.deepcopy(model).parameters()) if "of_a_copy" in flags else clipped
    for _step in range(STEPS):
        if "before" in flags:
            nn.utils.clip_grad_norm_(clipped, 1.0)
        for _ in range(2):
            ids = torch.randint(12 if "new_tokens" in flags else 8, (4, 8))
            ids[:, 6:] = 11 if "new_padding" in flags else 0
            (nn.functional.mse_loss(model(ids), torch.randn(4, 8, 4)) / 2).backward()
            if "micro" in flags:
                schedule.step()
        if not {"before", "after"} & set(flags):
            (Library() if "library" in flags else nn.utils).clip_grad_norm_(clipped, 1.0)
        if "constant" in flags:
            optimizer.param_groups[0]["lr"] = 0.01
        optimizer.step()
        if "after" in flags or "logs_norm" in flags:
            nn.utils.clip_grad_norm_(clipped, 1.0)
        optimizer.zero_grad()
        for _ in range(0 if {"micro", "never"} & set(flags) else 1 + ("by_rank" in flags)):
            schedule.step(*[1.0] * ("plateau" in flags))
        if "twice" in flags:
            schedule.step()
        if second:
            second.step()


def sweep():
    """Each short run has a schedule that is just as long."""
    for _seed in range(50):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = schedules.CosineAnnealingLR(optimizer, 10)
        for _step in range(10):
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def ends_itself():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = schedules.CosineAnnealingLR(optimizer, 10)
    for step in range(1000):
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == 9:
            break


def two_optimizers():
    model = nn.Linear(2, 2)
    optimizers = [torch.optim.SGD([weight], 0.1) for weight in model.parameters()]
    both = [schedules.CosineAnnealingLR(optimizer, 10) for optimizer in optimizers]
    for _step in range(10):
        model(torch.randn(4, 2)).square().mean().backward()
        for place in range(2):
            optimizers[place].step()
            both[place].step()
        model.zero_grad()
