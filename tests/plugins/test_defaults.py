"""The cases that leave a stack's optimizers and schedulers to their documented defaults."""

import functools

import pytest
import torch
from in_process import Bench

from truestep_deepspeed import own_cases as deepspeed_cases
from truestep_deepspeed.settings import engine_config
from truestep_torch import own_cases

CASES = [
    spec
    for spec in (*own_cases.QUICK["eager"], *own_cases.FULL["eager"])
    if spec.variant("settings") or spec.variant("scheduler")
]
SCHEDULERS = torch.optim.lr_scheduler


def findings(folder, spec):
    bench = Bench(folder)
    return bench.compare("updates", bench.train(spec)).findings


@pytest.mark.parametrize("spec", CASES, ids=lambda spec: spec.label)
def test_torch_has_the_defaults_that_it_documents(tmp_path, spec):
    assert not findings(tmp_path, spec)


@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [
        (torch.optim, "AdamW", {"lr": 2e-3}),
        (torch.optim, "AdamW", {"eps": 1e-6}),
        (torch.optim, "AdamW", {"weight_decay": 0.0}),
        (torch.optim, "AdamW", {"betas": (0.9, 0.99)}),
        (torch.optim, "Adafactor", {"weight_decay": 1e-2}),
        (torch.optim, "Muon", {"momentum": 0.9}),
        (SCHEDULERS, "LinearLR", {"total_iters": 4}),
        (SCHEDULERS, "StepLR", {"gamma": 0.5}),
        (SCHEDULERS, "CosineAnnealingWarmRestarts", {"eta_min": 1e-3}),
    ],
)
def test_another_default_is_caught(tmp_path, monkeypatch, owner, name, wrong):
    spec = next(own for own in CASES if name.lower() in own.label.lower())
    monkeypatch.setattr(owner, name, functools.partial(getattr(owner, name), **wrong))
    assert findings(tmp_path, spec)


def test_deepspeed_is_told_no_more_than_it_needs():
    bare = [spec for spec in deepspeed_cases.QUICK["zero1"] if spec.variant("settings")]
    configs = [engine_config({"zero_optimization": {"stage": 1}}, spec, [8]) for spec in bare]
    parts = [config.get("scheduler") or config["optimizer"] for config in configs]
    assert {part["type"]: set(part["params"]) for part in parts} == {
        "WarmupLR": set(),
        "WarmupCosineLR": {"warmup_num_steps", "total_num_steps"},
        "WarmupDecayLR": {"total_num_steps"},
        "OneCycle": {"cycle_min_lr", "cycle_max_lr"},
        "LRRangeTest": set(),
        "Adam": {"weight_decay", "torch_adam"},
    }
