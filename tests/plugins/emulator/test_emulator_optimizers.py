"""The device's updates against torch's, and what an optimizer may change after compilation."""

import pytest
import torch
from torch import nn

from truestep_ipu import emulator as poptorch

X = torch.linspace(-2, 2, 32).reshape(8, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 5), nn.Linear(5, 4)

    def forward(self, x):
        return nn.functional.mse_loss(self.second(self.first(x).tanh()), x)


class Dot(nn.Module):
    """Its gradient is its input."""

    def __init__(self, *values):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(values))

    def forward(self, x):
        return poptorch.identity_loss(self.weight * x, "sum")


def step(model, optimizer, *gradient):
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(torch.tensor(gradient))
    trainer.copyWeightsToHost()
    return trainer


def groups(model):
    return [
        {"params": model.first.parameters()},
        {"params": model.second.parameters(), "lr": 0.02, "weight_decay": 0.0},
    ]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("loss_scaling", [1.0, 128.0])
@pytest.mark.parametrize(
    ("kind", "arguments", "clip"),
    [
        ("SGD", {}, None),
        ("SGD", {"momentum": 0.9}, None),
        ("SGD", {"momentum": 0.9, "nesterov": True}, None),
        ("AdamW", {}, None),
        ("AdamW", {"betas": (0.8, 0.9), "eps": 1e-2}, 0.1),
    ],
)
def test_scheduled_training_matches_torch(kind, arguments, clip, loss_scaling):
    model, reference = Net(), Net()
    arguments = {"lr": 0.05, "weight_decay": 0.1, **arguments}
    on_device = getattr(poptorch.optim, kind)(
        groups(model), loss_scaling=loss_scaling, max_grad_norm=clip, **arguments
    )
    on_host = getattr(torch.optim, kind)(groups(reference), **arguments)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (1 + count))
        for optimizer in (on_device, on_host)
    ]
    options = poptorch.Options().replicationFactor(2)
    options.Training.gradientAccumulation(2)
    trainer = poptorch.trainingModel(model, options, on_device)
    for _ in range(5):
        trainer(X)
        on_host.zero_grad()
        reference(X).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(reference.parameters(), clip) > clip
        on_host.step()
        for schedule in schedules:
            schedule.step()
        trainer.setOptimizer(on_device)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("start", "arguments", "change"),
    [
        ((3.0, 4.0), {}, 5 / 2**0.5),
        ((3.0, 4.0), {"max_weight_norm": 2.0}, 2 / 2**0.5),
        ((3.0, 4.0), {"max_weight_norm": 0.0}, 1.0),
        ((0.0, 0.0), {}, 1.0),
        ((0.0, 0.0), {"bias_correction": False}, 0.1 / 0.001**0.5),
    ],
)
def test_lamb_scales_the_step_by_the_trust_ratio(start, arguments, change):
    model = Dot(*start)
    optimizer = poptorch.optim.LAMB(model.parameters(), lr=1.0, weight_decay=0.0, **arguments)
    step(model, optimizer, 2.0, -7.0)
    assert model.weight.tolist() == pytest.approx([start[0] - change, start[1] + change], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "arguments", "change"),
    [
        ("AdamW", {"bias_correction": False}, 1.0),
        ("SGD", {"momentum": 0.9, "dampening": 0.75}, 0.5),
        ("SGD", {"maximize": True}, 2.0),
        ("SGD", {"loss_scaling": 8.0, "max_grad_norm": 1.0}, 0.125),
        ("SGD", {"loss_scaling": 8.0, "max_grad_norm": 1.0, "momentum": 0.9}, 0.125),
    ],
)
def test_where_the_device_differs_from_torch(kind, arguments, change):
    model = Dot(0.0)
    step(model, getattr(poptorch.optim, kind)(model.parameters(), lr=1.0, **arguments), 2.0)
    assert model.weight.item() == pytest.approx(-change)


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [
        ("SGD", {}, None),
        ("SGD", {"momentum": 0.0}, 24.0),
        ("AdamW", {"betas": (0.5, 0.5)}, 1.5),
        ("AdamW", {"betas": (0.5, 0.5), "first_order_momentum_accum_type": torch.half}, 1.5),
    ],
)
def test_velocity_carries_the_loss_scale_and_moments_do_not(kind, arguments, expected):
    model = Dot(0.0)
    optimizer = getattr(poptorch.optim, kind)(
        model.parameters(), lr=0.0, loss_scaling=8.0, **arguments
    )
    step(model, optimizer, 3.0)
    assert optimizer.state_dict()["ipu_state"].get("Accl1___weight") == expected


def test_only_set_optimizer_changes_the_learning_rate():
    model = Dot(0.0)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = 10.0
    trainer(torch.ones(1))
    assert model.weight == -1
    trainer.setOptimizer(optimizer)
    trainer(torch.ones(1))
    assert model.weight == -11


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("lr", lambda o: o.param_groups[0].update(lr=0.5)),
        ("beta1", lambda o: o.param_groups[0].update(betas=(0.5, 0.999))),
        ("loss_scaling", lambda o: setattr(o, "loss_scaling", 2.0)),
        ("max_grad_norm", lambda o: setattr(o, "max_grad_norm", 2.0)),
    ],
)
def test_constants_cannot_change(name, change):
    model = Dot(0.0)
    optimizer = poptorch.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    trainer = step(model, optimizer, 1.0)
    change(optimizer)
    with pytest.raises(poptorch.Error, match=f"Cannot change {name}"):
        trainer.setOptimizer(optimizer)


def test_a_constant_can_be_made_variable_but_the_type_cannot_change():
    model = Dot(1.0)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0)
    optimizer.variable_attrs.markAsVariable("weight_decay")
    trainer = step(model, optimizer, 0.0)
    optimizer.param_groups[0]["weight_decay"] = 0.5
    trainer.setOptimizer(optimizer)
    trainer(torch.zeros(1))
    assert model.weight == 0.5
    with pytest.raises(poptorch.Error, match="optimizer type"):
        trainer.setOptimizer(poptorch.optim.LAMB(model.parameters()))


def test_an_overridden_step_never_runs(caplog):
    class Frozen(poptorch.optim.SGD):
        def step(self, closure=None):
            raise AssertionError("step() ran")

    model = Dot(0.0)
    step(model, Frozen(model.parameters(), lr=1.0), 1.0)
    assert model.weight == -1
    assert "will not run" in caplog.text


def test_an_optimizer_built_before_a_layer_is_replaced_fails_to_compile():
    model = Net()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0)
    model.first = nn.Linear(4, 5)
    with pytest.raises(poptorch.Error, match="after replacing layers"):
        poptorch.trainingModel(model, optimizer=optimizer).compile(X)


def test_a_weight_left_out_of_the_optimizer_trains_unless_frozen():
    model, start = Net(), Net()
    model.first.bias.requires_grad_(False)
    optimizer = poptorch.optim.AdamW(model.second.parameters())
    poptorch.trainingModel(model, optimizer=optimizer)(X)
    assert not torch.equal(model.first.weight, start.first.weight)
    assert torch.equal(model.first.bias, start.first.bias)


@pytest.mark.parametrize(
    ("error", "build"),
    [
        (ValueError, lambda p: poptorch.optim.AdamW(p, amsgrad=True)),
        (ValueError, lambda p: poptorch.optim.SGD(p, lr=-1.0)),
        (AssertionError, lambda p: poptorch.optim.AdamW(p, betas=[0.9, 0.99])),
        (AssertionError, lambda p: poptorch.optim.AdamW(p, accum_type=torch.bfloat16)),
        (TypeError, lambda p: poptorch.optim.LAMB(p, max_grad_norm=1.0)),
        (poptorch.Error, lambda p: poptorch.optim.SGD(p, lr=1.0, use_combined_accum=True)),
        (poptorch.Error, lambda p: torch.optim.Adagrad(p)),
    ],
)
def test_unsupported_optimizers_are_refused(error, build):
    model = Net()
    with pytest.raises(error):
        poptorch.trainingModel(model, optimizer=build(model.parameters()))


def small_float16_update(start, stochastic, seed=0):
    model = Dot(*[start] * 4000).half()
    options = poptorch.Options().randomSeed(seed)
    options.Precision.enableStochasticRounding(stochastic)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=2**-12)
    poptorch.trainingModel(model, options, optimizer)(torch.ones(1).half())
    return model.weight.double()


@pytest.mark.parametrize("start", [1.5, -1.5])
def test_only_stochastic_rounding_keeps_a_small_float16_update(start):
    assert (small_float16_update(start, False) == start).all()
    weights = small_float16_update(start, True)
    assert set(weights.tolist()) == {start, start - 2**-10}
    assert (start - weights.mean().item()) == pytest.approx(2**-12, rel=0.1)
    assert torch.equal(weights, small_float16_update(start, True))
    assert not torch.equal(weights, small_float16_update(start, True, seed=1))


def test_float16_gradients_accumulate_in_float32():
    model, options = Dot(0.0).half(), poptorch.Options()
    options.Training.gradientAccumulation(3)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=3.0)
    poptorch.trainingModel(model, options, optimizer)(torch.tensor([2048, 1, -2048]).half())
    assert model.weight == -1
