"""Host and device memory: weights, optimizer state, random state and the executor's life."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

from truestep_ipu import emulator as poptorch

X = torch.linspace(-1, 1, 32).reshape(8, 4)


class Net(nn.Module):
    def __init__(self, dropout=0.0, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(dropout))
        self.layers[1].num_batches_tracked = torch.zeros(())  # an integer would be a constant

    def forward(self, x):
        return poptorch.identity_loss((self.layers(x) - 1).square(), "mean")


def train(model, options=None, lr=0.125):
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=lr)
    return poptorch.trainingModel(model, options, optimizer), optimizer


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def device_lr(optimizer):
    return optimizer.state_dict()["ipu_param"]["learningRate___specific___layers.0.weight"]


def test_reading_a_parameter_or_buffer_fetches_it_and_overwrites_old_views():
    model = Net()
    trainer, _ = train(model)
    view, before = model.state_dict(), copy.deepcopy(model.state_dict())
    trainer(X)
    assert torch.equal(view["layers.1.bias"], before["layers.1.bias"])
    assert model.layers[1].num_batches_tracked == 1
    assert not torch.equal(view["layers.1.bias"], before["layers.1.bias"])
    assert all(parameter.grad is None for parameter in model.parameters())


def test_host_edits_do_nothing_until_uploaded():
    model = Net()
    trainer, _ = train(model, lr=0.0)
    loss = trainer(X)
    zeros = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    model.load_state_dict(zeros)
    assert trainer(X) == loss
    trainer.load_state_dict(zeros)
    assert trainer(X) == 1 != loss


def test_uploading_without_reading_back_undoes_training():
    trainer, _ = train(Net())
    first = trainer(X)
    trainer.copyWeightsToDevice()
    assert trainer(X) == first
    trainer.copyWeightsToHost()
    trainer.copyWeightsToDevice()
    assert trainer(X) < first


def test_dropping_the_executor_loses_what_was_not_read_back():
    model = Net()
    train(model)[0](X)
    gc.collect()
    assert model.layers[1].num_batches_tracked == 0


def test_inference_follows_training_of_the_same_module_only():
    model = Net()
    trainer, _ = train(model)
    same, outer = poptorch.inferenceModel(model), poptorch.inferenceModel(nn.Sequential(model))
    before = same(X)
    assert outer(X) == before
    trainer(X)
    assert same(X) < before
    assert outer(X) == before


def test_copies_of_a_wrapped_model_are_plain_and_current():
    model = Net()
    trainer, _ = train(model)
    trainer(X)
    duplicate = copy.deepcopy(model)
    assert duplicate.layers[1].num_batches_tracked == 1
    assert type(duplicate.layers[0].weight) is nn.Parameter
    trainer(X)
    saved = through_a_file(model.state_dict(keep_vars=True))
    assert saved["layers.1.num_batches_tracked"] == 2
    assert {type(value) for value in saved.values()} == {nn.Parameter, torch.Tensor}


def test_destroy_reads_back_and_unwraps_but_only_once_compiled():
    model = Net()
    trainer, optimizer = train(model)
    trainer.destroy()
    with pytest.raises(RuntimeError, match="already wrapped"):
        train(model)
    trainer(X)
    trainer.destroy()
    assert not trainer.isCompiled()
    assert type(model.layers[0].weight) is nn.Parameter
    assert model.layers[1].num_batches_tracked == 1
    assert optimizer.state_dict()["ipu_state"]["Step___layers.0.weight"] == 1
    assert train(model)[0](X).isfinite()


@pytest.mark.parametrize(
    "action",
    [
        lambda t: t.copyWeightsToHost(),
        lambda t: t.copyWeightsToDevice(),
        lambda t: t.attachToDevice(),
        lambda t: t.detachFromDevice(),
        lambda t: t.rng_state,
    ],
)
def test_the_device_is_out_of_reach_before_compilation(action):
    with pytest.raises(poptorch.Error, match="not compiled"):
        action(train(Net())[0])


def test_detaching_loses_nothing():
    steady, paused = train(Net(0.5))[0], train(Net(0.5))[0]
    for _ in range(3):
        assert paused(X) == steady(X)
        with pytest.raises(poptorch.Error, match="already attached"):
            paused.attachToDevice()
        paused.detachFromDevice()
        assert not paused.isAttachedToDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        paused.detachFromDevice()


@pytest.mark.parametrize("forget", [None, "weights", "optimizer", "rng"])
def test_a_resume_is_exact_only_with_all_three_states(forget):
    model = Net(0.5)
    trainer, optimizer = train(model, poptorch.Options().randomSeed(3))
    trainer(X)
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), trainer.rng_state])
    expected = [trainer(X).item() for _ in range(3)]

    resumed, optimizer = train(Net(0.5), poptorch.Options().randomSeed(3))
    if forget != "weights":
        resumed.load_state_dict(saved[0])
    if forget != "optimizer":
        optimizer.load_state_dict(saved[1])
    resumed.compile(X)
    assert resumed.rng_state == [3]
    if forget != "rng":
        resumed.rng_state = saved[2]
    assert ([resumed(X).item() for _ in range(3)] == expected) == (forget is None)


def test_the_devices_random_stream_is_its_own():
    def masks(seed):
        options = poptorch.Options().replicationFactor(2).randomSeed(seed)
        host_state = torch.get_rng_state()
        result = poptorch.inferenceModel(nn.Dropout(), options)(torch.ones(2, 64))
        assert torch.equal(torch.get_rng_state(), host_state)
        return result

    first = masks(1)
    assert not torch.equal(first[0], nn.Dropout()(torch.ones(64)))
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first, masks(1))
    assert not torch.equal(first, masks(2))


def test_optimizer_state_appears_at_compilation():
    trainer, optimizer = train(Net())
    assert optimizer.state_dict()["ipu_state"] is None
    trainer.compile(X)
    state = optimizer.state_dict()["ipu_state"]
    assert {key.split("___")[0] for key in state} == {"Accl1", "Accl2", "Step"}
    assert {*state, "Gradient___layers.0.weight"} <= set(trainer.getTensorNames())


def test_bad_optimizer_state_is_refused_and_missing_state_warns(caplog):
    trainer, optimizer = train(Net())
    trainer(X)
    saved = optimizer.state_dict()
    with pytest.raises(RuntimeError, match="ipu_state"):
        optimizer.load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
    wider, other = train(Net(width=8))
    other.load_state_dict(saved)
    with pytest.raises(poptorch.Error, match=r"Accl1___layers\.0\.weight"):
        wider.compile(X)
    optimizer.load_state_dict({**saved, "ipu_state": {"Accl1___other": torch.ones(1)}})
    trainer(X)
    assert "has no Accl2___layers.0.weight" in caplog.text


def test_saved_hyperparameters_never_reach_the_device():
    """PT:python/poptorch.cpp:1031 writes them to the host's copy, which PA:popx/devicex.cpp:1587
    fills from the optimizer before it is sent."""
    trainer, optimizer = train(Net())
    trainer(X)
    resumed, other = train(Net())
    other.load_state_dict(optimizer.state_dict())
    other.param_groups[0]["lr"] = 0.5
    resumed.setOptimizer(other)
    resumed.compile(X)
    assert device_lr(other) == 0.5


def test_a_fresh_optimizer_inherits_the_devices_moments():
    model = Net()
    trainer, first = train(model)
    trainer(X)
    second = poptorch.optim.AdamW(model.parameters(), lr=0.5)
    trainer.setOptimizer(second)
    trainer(X)
    steps = [o.state_dict()["ipu_state"]["Step___layers.0.weight"] for o in (first, second)]
    assert steps == [1, 2]
