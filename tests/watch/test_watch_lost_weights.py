"""Loops whose optimizer never reaches the weights that get the gradients."""

import copy
import functools

import torch
from forked_watch import outcome, record, watch

from truestep.protocol.watched import processes_in


def train(replaces=False, steps=True):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model = copy.deepcopy(model) if replaces else model
    for _ in range(6):
        model.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        if steps:
            optimizer.step()


def test_a_resume_that_replaces_the_model_behind_its_optimizer_fails(tmp_path):
    links = watch(tmp_path, train, resume=functools.partial(train, True), replayed=False)
    assert outcome({"resume": links["resume"]}).startswith("resume:no_gradients")


def test_a_loop_that_never_steps_has_its_passes_and_its_optimizer_on_record(tmp_path):
    folder = record(tmp_path / "run", functools.partial(train, steps=False), replayed=False)
    (process,) = processes_in(folder).values()
    assert (process.passes, process.steps, process.idle_optimizers) == (6, 0, ("SGD",))
