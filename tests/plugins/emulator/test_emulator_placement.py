"""Pipelines, recomputation, serialized products, the IPU count and the executable cache."""

import json

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep_ipu import emulator as poptorch

Mode = poptorch.MatMulSerializationMode
X = torch.randn(36, 4, generator=torch.Generator().manual_seed(0))


class Stack(nn.Module):
    def __init__(self, ipus=(0,), in_place=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.ReLU(in_place), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
                for _ in ipus
            )
        )
        for layer, ipu in zip(self.layers, ipus):
            poptorch.BeginBlock(layer, ipu_id=ipu)

    def forward(self, x):
        for layer in self.layers:
            x = poptorch.recomputationCheckpoint(layer(x))
        return poptorch.identity_loss(x.square(), "mean")


def options(accumulation=9, strategy=poptorch.PipelinedExecution):
    result = poptorch.Options().setExecutionStrategy(strategy(poptorch.AutoStage.AutoIncrement))
    result.Training.gradientAccumulation(accumulation)
    return result


def compiled(model, opts, x=X, **arguments):
    optimizer = poptorch.optim.SGD(model.parameters(), **{"lr": 0.1, **arguments})
    trainer = poptorch.trainingModel(model, opts, optimizer)
    trainer.compile(x)
    return trainer


def operations(executor):
    return [op for graph in json.loads(executor._debugGetPopartIR()).values() for op in graph]


def recomputed(executor):
    return sum(op["attributes"].get("recompute") == "YES" for op in operations(executor))


class Counter(TorchDispatchMode):
    def __init__(self, op):
        super().__init__()
        self.op, self.count = op, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is self.op
        return func(*args, **(kwargs or {}))


def test_a_pipeline_needs_enough_micro_batches_and_sharding_does_not():
    layout = (0, 1, 2, 3, 0)
    assert compiled(Stack(layout), options(9)).isCompiled()
    assert compiled(Stack(layout), options(1, poptorch.ShardedExecution)).isCompiled()
    with pytest.raises(poptorch.Error, match="gradientAccumulation of at least 9"):
        compiled(Stack(layout), options(6))
    with pytest.raises(poptorch.Error, match="deviceIterations of at least 5"):
        poptorch.inferenceModel(Stack(layout), options(1).deviceIterations(4)).compile(X)


def test_stages_are_counted_from_ipu_0():
    with pytest.raises(poptorch.Error, match="2 stages"):
        compiled(Stack((1,)), options(1))


def test_returning_to_an_ipu_needs_auto_increment():
    same_as_ipu = options().setExecutionStrategy(poptorch.PipelinedExecution())
    with pytest.raises(poptorch.Error, match="AutoIncrement"):
        compiled(Stack((0, 1, 0)), same_as_ipu)


def test_a_shared_weight_stays_on_one_ipu():
    together, apart = Stack((0, 1, 0)), Stack((0, 1, 1))
    for model in (together, apart):
        model.layers[2][1].weight = model.layers[0][1].weight
    assert compiled(together, options()).isCompiled()
    with pytest.raises(poptorch.Error, match=r"layers\.0\.1\.weight is used on IPU 0 and IPU 1"):
        compiled(apart, options())


def test_a_block_begins_once_until_removed():
    model = Stack((0, 1))
    with pytest.raises(poptorch.Error, match="already"):
        poptorch.BeginBlock(model.layers[0], ipu_id=0)
    poptorch.removeBlocks(model)
    assert poptorch.BeginBlock(model.layers[0], ipu_id=0) is model.layers[0]
    assert compiled(model, options(1)).isCompiled()


def test_the_ipu_count_is_a_power_of_two_up_to_64():
    with pytest.raises(poptorch.Error, match="power of two"):
        compiled(Stack((0, 1, 2)), options())
    assert compiled(Stack((0, 1, 2)), options().autoRoundNumIPUs()).isCompiled()
    assert compiled(Stack((0, 1, 2)), options().useIpuModel(True)).isCompiled()
    with pytest.raises(poptorch.Error, match="at most 64"):
        compiled(Stack((0, 127)), options())
    assert not poptorch.ipuHardwareIsAvailable()


def test_an_attached_model_holds_its_ipus():
    first, second, third = (
        poptorch.inferenceModel(nn.ReLU(), poptorch.Options().replicationFactor(32))
        for _ in range(3)
    )
    x = torch.ones(32)
    first(x)
    # Which of the two is refused depends on whether other tests left a model attached.
    with pytest.raises(poptorch.Error, match="Failed to acquire 32 IPU"):
        _ = second(x), third(x)
    first.detachFromDevice()
    assert torch.equal(third(x), x)
    with pytest.raises(poptorch.Error, match="Failed to acquire 32 IPU"):
        first(x)
    third.destroy()
    first.destroy()
    assert torch.equal(first(x), x)
    first.destroy()
    second.destroy()


@pytest.mark.parametrize("in_place", [False, True])
def test_recomputation_runs_forward_twice_and_changes_nothing(in_place):
    results, linears = [], []
    for recompute in (True, False):
        model, opts = Stack((0, 0, 1), in_place), options()
        if not recompute:
            opts._Popart.set("autoRecomputation", 0)
        trainer = compiled(model, opts)
        with Counter(torch.ops.aten.addmm.default) as counter:
            trainer(X)
        assert bool(recomputed(trainer)) == recompute
        results.append(model.state_dict())
        linears.append(counter.count)
    assert linears == [2 * 27, 27]
    assert results[0]["layers.0.2.running_mean"].all()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_only_a_training_pipeline_over_several_ipus_recomputes():
    assert not recomputed(compiled(Stack((0, 0)), options()))
    assert not recomputed(compiled(Stack((0, 1)), options(9, poptorch.ShardedExecution)))


class Product(nn.Module):
    def __init__(self, mode, factor):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 24).reshape(4, 6))
        self.mode, self.factor = mode, factor

    def forward(self, x):
        product = poptorch.serializedMatMul(x, self.weight, self.mode, self.factor)
        return poptorch.identity_loss(product.square(), "mean")


@pytest.mark.parametrize("mode", Mode)
def test_a_serialized_product_runs_in_slices(mode):
    model, reference = Product(mode, 2), Product(mode, 2)
    trainer = compiled(model, options(1), lr=1.0)
    with Counter(torch.ops.aten.mm.default) as counter:
        trainer(X)
    reference(X).backward()
    torch.testing.assert_close(model.weight.data, reference.weight - reference.weight.grad)
    names = [op["name"] for op in operations(trainer)]
    sliced = any("_SliceLhs" in name or "_SliceRhs" in name for name in names)
    assert (sliced, counter.count) == ((False, 2) if mode is Mode.Disabled else (True, 4))


@pytest.mark.parametrize("factor", [0, 4])
def test_the_factor_must_divide_the_dimension_on_the_device(factor):
    model = Product(Mode.OutputChannels, factor)
    assert model(X).isfinite()
    with pytest.raises(poptorch.Error, match="must divide the size 6"):
        compiled(model, options(1))


@pytest.mark.parametrize(
    ("files", "second"),
    [
        (1, lambda o: compiled(Stack(seed=1), o.randomSeed(5), lr=0.5)),
        (2, lambda o: compiled(Stack(), o, X[:18])),
        (2, lambda o: compiled(Stack().half(), o, X.half())),
        (2, lambda o: compiled(Stack().eval(), o)),
        (2, lambda o: compiled(Stack(), o.outputMode(poptorch.OutputMode.All))),
        (2, lambda o: compiled(Stack(), o, max_grad_norm=1.0)),
        (2, lambda o: compiled(Stack(), o, momentum=0.0)),
    ],
)
def test_the_cache_has_one_file_for_each_executable(tmp_path, files, second):
    opts = options().enableExecutableCaching(str(tmp_path))
    assert operations(compiled(Stack(), opts))
    ir = second(opts.clone())._debugGetPopartIR()
    assert len(list(tmp_path.glob("*.popef"))) == files
    assert (ir == "unavailable (Cached executable)") == (files == 1)
