"""How a call's rows are shared out, what comes back, and which arguments are refused."""

import pytest
import torch
from torch import nn

from truestep_ipu import emulator as poptorch


class Dot(nn.Module):
    """Its gradient is the mean of the rows it is given."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.shapes = []

    def forward(self, x, scale=1):
        self.shapes.append(tuple(x.shape))
        return x, poptorch.identity_loss(self.weight * x * scale, "mean"), x.sum()


class Echo(nn.Module):
    def forward(self, batch):
        return {name: value + 0 for name, value in batch.items()}


def options(iterations=1, accumulation=1, replicas=1, mode=poptorch.OutputMode.Default):
    result = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    result.Training.gradientAccumulation(accumulation)
    return result.outputMode(mode)


def train(model, opts, **arguments):
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0, **arguments)
    return poptorch.trainingModel(model, opts, optimizer)


def test_forward_sees_one_micro_batch_once():
    model = Dot()
    trainer = train(model, options(2, 3, 2))
    trainer(torch.ones(24))
    trainer(torch.ones(24))
    assert model.shapes == [(2,)]


@pytest.mark.parametrize(
    "arguments", [(torch.ones(6),), (torch.ones(4), torch.tensor(2.0))], ids=["rows", "0-d"]
)
def test_every_tensor_must_divide_among_the_micro_batches(arguments):
    with pytest.raises(AssertionError, match="not a multiple of 2 device iterations"):
        train(Dot(), options(2, 2))(*arguments)


@pytest.mark.parametrize(
    ("mode", "rows", "sums"),
    [
        (poptorch.OutputMode.All, list(range(16)), [1, 5, 9, 13, 17, 21, 25, 29]),
        (poptorch.OutputMode.Final, [12, 13, 14, 15], [25, 29]),
        (poptorch.OutputMode.Default, [12, 13, 14, 15], [25, 29]),
        (poptorch.OutputMode.Sum, [24, 28, 32, 36], [52, 68]),
    ],
)
def test_output_modes_follow_iteration_accumulation_replica_order(mode, rows, sums):
    found_rows, _, found_sums = train(Dot(), options(2, 2, 2, mode))(torch.arange(16.0))
    assert found_rows.tolist() == rows
    assert found_sums.tolist() == sums


def test_a_lone_scalar_stays_0d_and_inference_returns_everything():
    assert train(Dot(), options(2, 2))(torch.ones(4))[1].shape == ()
    assert poptorch.inferenceModel(Dot(), options(4))(torch.ones(4))[1].shape == (4,)


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [(poptorch.ReductionType.Mean, [0, -1.5, -7]), (poptorch.ReductionType.Sum, [0, -6, -28])],
)
def test_each_iteration_makes_one_update_from_its_own_rows(reduction, weights):
    model, opts = Dot(), options(2, 2, 2, poptorch.OutputMode.All)
    opts.Training.accumulationAndReplicationReductionType(reduction)
    trainer = train(model, opts)
    _, losses, _ = trainer(torch.arange(8.0))
    assert losses.tolist() == [weights[row // 4] * row for row in range(8)]
    assert model.weight.item() == weights[2]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (poptorch.OutputMode.All, [0, 8, 16, 24]),
        (poptorch.OutputMode.Sum, [16, 32]),
        (poptorch.OutputMode.Final, [16, 24]),
    ],
)
def test_anchors_follow_the_models_mode_and_carry_the_loss_scale(mode, expected):
    opts = options(1, 2, 2, mode)
    assert opts.anchorTensor("g", "Gradient___weight", poptorch.OutputMode.All) is None
    trainer = train(Dot(), opts, loss_scaling=8.0)
    trainer(torch.arange(4.0))
    assert trainer.getAnchoredTensor("g").tolist() == expected
    with pytest.raises(AssertionError, match="other"):
        trainer.getAnchoredTensor("other")


@pytest.mark.parametrize("name", ["missing", "frozen", "unused"])
def test_only_a_gradient_that_exists_can_be_anchored(name):
    model, opts = Dot(), options()
    model.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
    model.unused = nn.Parameter(torch.ones(1))
    opts.anchorTensor("g", f"Gradient___{name}")
    with pytest.raises(poptorch.Error, match=f"Cannot anchor Gradient___{name}"):
        train(model, opts).compile(torch.ones(1))


@pytest.mark.parametrize(
    "arguments",
    [(torch.ones(4),), (torch.ones(2).half(),), (torch.ones(2), 3), ([torch.ones(2)],), ()],
    ids=["shape", "dtype", "constant", "structure", "missing"],
)
def test_nothing_recompiles(arguments):
    trainer = train(Dot(), options())
    trainer(torch.ones(2))
    trainer(scale=1, x=torch.ones(2))
    with pytest.raises(poptorch.Error, match=r"mismatch|do not fit"):
        trainer(*arguments)


def test_a_dict_is_matched_by_key():
    model = poptorch.inferenceModel(Echo())
    one, two = torch.ones(1), torch.full((1,), 2.0)
    model({"a": one, "b": two})
    assert model({"b": one, "a": two}) == {"a": 2, "b": 1}
    with pytest.raises(poptorch.Error, match=r"batch\['b'\] is absent"):
        model({"a": one})


def test_wide_types_are_narrowed():
    batch = {
        "long": torch.tensor([2**32 + 5]),
        "double": torch.tensor([0.1], dtype=torch.float64),
        "bfloat": torch.tensor([0.5], dtype=torch.bfloat16),
    }
    result = poptorch.inferenceModel(Echo())(batch)
    assert [value.dtype for value in result.values()] == [torch.int32, torch.float32, torch.half]
    assert result["long"].item() == 5
    with pytest.raises(poptorch.Error, match="bfloat16"):
        train(Dot().bfloat16(), options())(torch.ones(1))


def test_inference_refuses_gradient_accumulation():
    with pytest.raises(poptorch.Error, match="gradientAccumulation 1"):
        poptorch.inferenceModel(Dot(), options(accumulation=2))


def test_wrapping_freezes_options_but_not_their_clone():
    opts = options()
    train(Dot(), opts)
    with pytest.raises(AttributeError, match="frozen"):
        opts.Training.gradientAccumulation(2)
    assert opts.clone().deviceIterations(2).device_iterations == 2
    assert opts.device_iterations == 1


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (AttributeError, lambda o: o.anchorMode(0)),
        (AttributeError, lambda o: setattr(o, "device_iteration", 2)),
        (AssertionError, lambda o: o.deviceIterations(2.0)),
        (AssertionError, lambda o: o.outputMode("all")),
        (AssertionError, lambda o: o.Precision.enableStochasticRounding(1)),
        (AssertionError, lambda o: o.setExecutionStrategy(poptorch.ShardedExecution)),
        (ValueError, lambda o: o.Precision.setPartialsType(torch.bfloat16)),
        (ValueError, lambda o: o.Training.accumulationAndReplicationReductionType(1)),
        (poptorch.Error, lambda o: o._Popart.set("autoRecompute", 0)),
        (poptorch.Error, lambda o: poptorch.PipelinedExecution("first")),
    ],
)
def test_unknown_options_and_values_are_refused(error, mistake):
    with pytest.raises(error):
        mistake(poptorch.Options())


def test_random_seed_also_seeds_the_host():
    expected = torch.rand(2, generator=torch.Generator().manual_seed(7))
    poptorch.Options().randomSeed(7)
    assert torch.equal(torch.rand(2), expected)
