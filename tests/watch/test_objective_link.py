"""`watch` probes a script's model after its last update, alone and on several ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from forked_watch import outcome, watch
from leaky_models import Attention, Model, Remembering, batch
from torch import nn


class Framework(nn.Module):
    """A wrapper that works only while its own loop is calling it."""

    def __init__(self, model):
        super().__init__()
        self.model, self.turns = model, 3

    def forward(self, **inputs):
        self.turns -= 1
        assert self.turns >= 0
        return self.model(**inputs)


def train(way, ahead):
    torch.manual_seed(0)
    model = Model(Remembering() if way == "remembers" else Attention(ahead), fused=way == "fused")
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if way == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (model.first, model.second, model):
            fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    if way == "framework":
        model = Framework(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    while True:
        inputs = batch()
        if way == "outside":
            loss = F.cross_entropy(model(inputs["ids"]).flatten(0, 1), inputs["labels"].flatten())
        else:
            loss = model(**inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize(
    "way",
    [
        *("outside", "fused", "framework"),
        *(pytest.param(way, marks=pytest.mark.slow) for way in ("ddp", "fsdp")),
    ],
)
def test_a_leak_fails_and_its_twin_is_sound(tmp_path, way, ahead):
    ranks = 2 if way in ("ddp", "fsdp") else 1
    links = watch(tmp_path, functools.partial(train, way, ahead), ranks)
    assert outcome(links) == "objective:sees_its_target" * ahead
    assert "later tokens" in links["objective"].summary
    assert [finding.module for finding in links["objective"].verdict.findings] == ["second"] * ahead


def test_a_model_that_cannot_be_probed_is_stated(tmp_path):
    links = watch(tmp_path, functools.partial(train, "remembers", 0))
    assert outcome(links) == ""
    assert any("was not probed" in note for note in links["objective"].verdict.notes)
