"""Where PopTorch gives another result than torch, or none. Each test names its source.

PT: is graphcore/poptorch and PA: is willow/src in graphcore/popart, both at release 3.4.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

from truestep_ipu import emulator as poptorch
from truestep_ipu.emulator import _placement

X = torch.tensor([[1.0, 2.0], [3.0, 5.0]])


class Script(nn.Module):
    def __init__(self, body, weight=None, **buffers):
        super().__init__()
        self.body, self.weight = body, nn.Parameter(torch.ones(1) if weight is None else weight)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.body(self, x)


def infer(body, x=X, options=None, **buffers):
    return poptorch.inferenceModel(Script(body, **buffers), options)(x)


def dot(m, x):
    return poptorch.identity_loss(m.weight * x, "sum")


def trained(weight, gradients, kind, options=None, **arguments):
    """The weight and the state after a step on each of the gradients."""
    model = Script(dot, weight)
    optimizer = getattr(poptorch.optim, kind)(model.parameters(), **arguments)
    trainer = poptorch.trainingModel(model, options, optimizer)
    for gradient in gradients:
        trainer(torch.tensor(gradient, dtype=weight.dtype))
    trainer.destroy()
    return model.weight.detach(), optimizer.state_dict()["ipu_state"]


def half(*values):
    return torch.tensor(values).half()


def test_weights_go_both_ways_in_the_order_of_their_memory():
    """PT:python/poptorch.cpp:428."""
    assert torch.equal(infer(lambda m, x: m.weight * 1, weight=X.t()), X)
    weight, _ = trained(torch.zeros(2, 2).t(), [X.tolist()], "SGD", lr=1.0)
    assert torch.equal(weight, -X.t())
    with pytest.raises(poptorch.Error, match="past the end"):
        infer(lambda m, x: x * m.wide, wide=torch.ones(1).expand(2))


def test_integer_and_boolean_buffers_are_constants():
    """PT:poptorch/source/dispatch_tracer/dispatchers/JitDispatch.cpp:117."""
    body = lambda m, x: dot(m, x * m.count.add_(1) * m.keep)  # noqa: E731
    model = Script(body, count=torch.tensor(1), keep=torch.tensor(True))
    trainer = poptorch.trainingModel(model, None, poptorch.optim.SGD(model.parameters(), lr=0.0))
    assert [trainer(X), trainer(X), model.count] == [22, 22, 1]
    trainer.load_state_dict({**model.state_dict(), "keep": torch.tensor(False)})
    assert trainer(X) == 22


@pytest.mark.parametrize("kind", ["AdamW", "LAMB"])
def test_adams_step_and_decay_take_the_weights_type(kind):
    """PA:popx/op/adamupdaterx.cpp:53,163. A step of 2^-26 is zero in float16."""
    arguments = {"lr": 2.0**20, "eps": 2.0**26, "weight_decay": 0.0}
    assert trained(torch.zeros(1), [[1.0]], kind, **arguments)[0] == -(2.0**-6)
    assert trained(half(0.0), [[1.0]], kind, **arguments)[0] == 0
    arguments = {"lr": 2.0**20, "weight_decay": 2.0**-26}
    assert trained(torch.ones(1), [[0.0]], kind, **arguments)[0] < 1
    assert trained(half(1.0), [[0.0]], kind, **arguments)[0] == 1


def test_sgds_variable_momentum_and_decay_take_the_weights_type():
    """PA:sgd.cpp:585."""
    _, state = trained(half(0.0), [[1.0], [0.0]], "SGD", lr=0.0, momentum=0.8)
    assert state["Accl1___weight"] == half(0.8).float()
    # In float32 the factor 1 - 2^-12 would take the weight to its lower neighbour.
    assert trained(half(2047.0), [[2.0**-4]], "SGD", lr=1.0, weight_decay=2.0**-12)[0] == 2047


@pytest.mark.parametrize(
    ("accumulation", "arguments", "moment"),
    [(1, {}, 0), (1, {"accum_type": torch.float16}, 2.0**-27), (2, {}, 2.0**-27)],
)
def test_adam_unscales_in_float16_without_an_accumulator(accumulation, arguments, moment):
    """PA:patterns/adamdecompose.cpp:259 and PA:op/mul.cpp:86."""
    model = Script(lambda m, x: poptorch.identity_loss(m.weight * x * 2.0**-13, "sum"), half(1.0))
    options = poptorch.Options()
    options.Training.gradientAccumulation(accumulation)
    optimizer = poptorch.optim.AdamW(
        model.parameters(), betas=(0.5, 0.5), loss_scaling=2.0**13, **arguments
    )
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer(half(*[2.0**-13] * accumulation))
    assert optimizer.state_dict()["ipu_state"]["Accl1___weight"] == moment


def test_replicas_add_in_float16_without_an_accumulator():
    """PA:adam.cpp:429 and PA:sgd.cpp:338."""
    options = poptorch.Options().replicationFactor(2)
    _, state = trained(half(0.0), [[2048.0, 1.0]], "SGD", options, lr=0.0, momentum=0.0)
    assert state["Accl1___weight"] == 1024


@pytest.mark.parametrize(
    "times",
    [lambda n: lambda m, x: x * n, lambda n: lambda m, x: x * torch.tensor([n, n])],
    ids=["number", "tensor"],
)
def test_the_cache_runs_the_old_constants(tmp_path, times):
    """PA:ir.cpp:4446 hashes what PA:tensorindex.cpp:91 prints: names, types and shapes."""
    for factor in (2.0, 3.0):
        options = poptorch.Options().enableExecutableCaching(str(tmp_path))
        assert torch.equal(infer(times(factor), options=options), X * 2)


def test_an_ipu_holds_only_so_much(monkeypatch):
    """PA:popx/irlowering.cpp:3540. State is on the chip by PA:tensorlocation.cpp:16."""
    monkeypatch.setattr(_placement, "IPU_BYTES", 1000)
    trained(torch.zeros(100), [[1.0]], "SGD", lr=1.0, momentum=0.5)
    with pytest.raises(poptorch.Error, match="Out of memory"):
        trained(torch.zeros(100), [[1.0]], "AdamW")


def attached(ipus):
    model = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().replicationFactor(ipus))
    model.compile(torch.ones(ipus))
    return model


@pytest.fixture
def four_ipus(monkeypatch):
    monkeypatch.setenv("TRUESTEP_EMULATED_IPUS", "4")
    monkeypatch.setattr(_placement, "_holders", type(_placement._holders)())


@pytest.mark.usefixtures("four_ipus")
def test_a_whole_group_must_be_free():
    """PT:popart_compiler/source/CompilerImpl.cpp:725,455."""
    models = [attached(1) for _ in range(4)]
    models[1].destroy()
    models[2].destroy()
    with pytest.raises(poptorch.Error, match=r"Failed to acquire 2 IPU\(s\)$"):
        attached(2)
    models[3].destroy()
    assert attached(2).isAttachedToDevice()
    with pytest.raises(poptorch.Error, match="No device found on the system with 8 IPUs"):
        attached(8)


@pytest.mark.usefixtures("four_ipus")
def test_a_failed_attach_cannot_be_tried_again():
    """PT:popart_compiler/source/CompilerImpl.cpp:625 clears the pointer that line 1224 follows."""
    model = attached(4)
    model.detachFromDevice()
    other = attached(1)
    with pytest.raises(poptorch.Error, match="Failed to acquire"):
        model.attachToDevice()
    other.destroy()
    with pytest.raises(poptorch.Error, match="would crash"):
        model.attachToDevice()


def test_an_operator_needs_a_handler_unless_its_inputs_are_constant():
    """PT:poptorch/source/ErrorOnUnsupportedAten.cpp:29, after EvaluateConstexprs.cpp:396."""
    assert torch.equal(infer(lambda m, x: x * torch.ones(2, 2).tril()), X.tril())
    with pytest.raises(poptorch.Error, match=r"model: \[aten::lgamma, aten::tril\]"):
        infer(lambda m, x: x.tril().lgamma_())


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * torch.ones(1).item(),
        lambda m, x: x[torch.tensor([True, False])],
        lambda m, x: x.repeat_interleave(torch.tensor([1, 2]), 0),
    ],
)
def test_even_a_constant_has_no_values_while_forward_runs(body):
    """PT:poptorch/source/dispatch_tracer/RegisterAtenOverloads.cpp:508; shapes come from torch's
    meta kernels, in TypeInferenceHandler.cpp:33."""
    with pytest.raises(poptorch.Error, match="static graph"):
        infer(body)


def test_a_plain_tensor_must_be_moved_to_the_device():
    """PT:poptorch/source/dispatch_tracer/TypeInferenceHandler.cpp:266."""
    table = torch.tensor([2.0, 3.0, 4.0])
    assert infer(lambda m, x: x * table[:2].to(x.device) * table[0].item())[0].tolist() == [4, 12]
    with pytest.raises(poptorch.Error, match="Expected an IPU tensor"):
        infer(lambda m, x: x * table[:2])


def test_an_empty_weight_is_refused():
    """PT:poptorch/source/dispatch_tracer/dispatchers/JitDispatch.cpp:85."""
    with pytest.raises(poptorch.Error, match="Zero-sized"):
        infer(lambda m, x: x, nothing=torch.zeros(0))


def test_average_pooling_has_no_divisor_and_adapts_only_evenly():
    """PT:poptorch/source/popart_canonicalization/PoolingOps.cpp:84,136."""
    assert infer(lambda m, x: functional.avg_pool2d(x, 2, divisor_override=1), X[None]) == X.mean()
    with pytest.raises(poptorch.Error, match="from 5 to 2"):
        infer(lambda m, x: functional.adaptive_avg_pool2d(x, 2), torch.ones(1, 4, 5))
