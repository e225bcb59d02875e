"""What compilation fixes, refuses or changes in a model's forward."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from truestep_ipu import emulator as poptorch

X = torch.tensor([1.0, 2.0])


class Script(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("count", torch.zeros(()))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def label():
    return torch.tensor([0])


def total(tensor):
    return poptorch.identity_loss(tensor, "sum")


def train(model, options=None, **arguments):
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0, **arguments)
    return poptorch.trainingModel(model, options, optimizer)


def gradient(body):
    model = Script(body)
    trainer = train(model)
    trainer(X)
    return (1 - model.weight).tolist()


def test_python_state_is_fixed_at_compilation():
    state = {"factor": 2, "offset": torch.zeros(2), "on_ipu": []}

    def body(_, x):
        state["on_ipu"].append(poptorch.isRunningOnIpu())
        return x * state["factor"] + state["offset"].to(x.device)

    model = poptorch.inferenceModel(Script(body))
    model.compile(X)
    state["factor"] = 3
    state["offset"].add_(1)
    assert model(X).tolist() == [2, 4]
    assert state["on_ipu"] == [True]
    assert not poptorch.isRunningOnIpu()


def write_through_a_view(_, x):
    base = torch.zeros(4)
    base[:2] = x
    return base.sum().item()


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x.sum().item(),
        lambda m, x: x if x.sum() > 0 else -x,
        lambda m, x: float(m.count),
        lambda m, x: x.tolist(),
        lambda m, x: x.numpy(),
        lambda m, x: x[x > 1],
        lambda m, x: x.nonzero(),
        lambda m, x: x.unique(),
        lambda m, x: torch.equal(x, x),
        lambda m, x: torch.rand(()).item(),
        write_through_a_view,
    ],
)
def test_python_cannot_see_device_values(body):
    model = Script(body)
    weight = model.weight
    with pytest.raises(poptorch.Error, match="static graph"):
        poptorch.inferenceModel(model).compile(X)
    assert model.weight is weight
    assert not poptorch.isRunningOnIpu()


def test_constants_start_afresh_in_each_call():
    def body(_, x):
        start = torch.tensor([0.0, 0.0])
        start += x * torch.arange(3).sum()
        return start + functional.one_hot(x.long(), 3)[0, 1]

    model = poptorch.inferenceModel(Script(body))
    assert [model(X).tolist(), model(X).tolist()] == [[4, 7], [4, 7]]


def test_the_top_mode_is_fixed_at_wrapping_and_a_layers_at_compilation():
    model = Script(lambda m, x: (x * m.training, x * m.layer.training))
    model.layer = nn.Identity()
    wrapped = poptorch.inferenceModel(model)
    model.eval()
    wrapped.compile(X)
    model.train()
    assert [output.tolist() for output in wrapped(X)] == [[1, 2], [0, 0]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x: (m.weight * x).sum(), "has 0"),
        (lambda m, x: functional.mse_loss(m.weight, x) + functional.l1_loss(m.weight, x), "has 2"),
        (lambda m, x: poptorch.identity_loss(m.weight * x, "none"), "one element"),
        (lambda m, x: total(m.weight.detach() * x), "no trainable parameter"),
    ],
)
def test_training_needs_one_scalar_loss(body, message):
    with pytest.raises(poptorch.Error, match=message):
        gradient(body)


def test_the_marked_loss_trains_and_not_the_returned_one():
    def mse(m, x):
        return functional.mse_loss(m.weight, x)

    assert gradient(lambda m, x: mse(m, x) / 4) == [0, -1]
    assert gradient(lambda m, x: mse(m, x).div_(4)) == [0, -1]
    assert gradient(lambda m, x: total(mse(m, x) / 4)) == [0, -0.25]
    assert gradient(lambda m, x: total(mse(m, x) + mse(m, x))) == [0, -2]


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 100


class Passes(Doubles):
    @staticmethod
    def forward(ctx, x):
        return x


def test_custom_backward_and_gradient_hooks_do_not_run():
    def hooked(m, x):
        product = m.weight * x
        product.register_hook(lambda grad: grad * 100)
        m.weight.register_hook(lambda grad: grad * 100)
        return total(product)

    assert gradient(lambda m, x: total(Doubles.apply(m.weight) * x)) == [2, 4]
    assert gradient(lambda m, x: total(Passes.apply(m.weight) * x)) == [1, 2]
    assert gradient(hooked) == [1, 2]


def test_detach_and_no_grad_stop_gradients():
    def without_grad(m, x):
        with torch.no_grad():
            fixed = m.weight * 5
        return total(m.weight * x + fixed)

    assert gradient(lambda m, x: total(m.weight * x + m.weight.detach() * 5)) == [1, 2]
    assert gradient(lambda m, x: total(m.weight * x + m.weight.data * 5)) == [1, 2]
    assert gradient(without_grad) == [1, 2]


def test_the_callers_autograd_mode_does_not_matter():
    with torch.no_grad():
        assert gradient(lambda m, x: total(m.weight * x)) == [1, 2]


def test_a_mask_stops_the_gradient_but_not_the_decay():
    model = Script(lambda m, x: total(m.weight * m.mask * x))
    model.register_buffer("mask", torch.tensor([0.0, 1.0]))
    trainer = train(model, weight_decay=0.25)
    trainer(X)
    assert model.weight.tolist() == [0.75, -1.25]


def count_rows(m, x):
    m.count += x.sum()
    return m.count * 1, total(m.weight * x)


def test_buffers_change_in_place_but_not_by_compiling():
    model = Script(count_rows)
    trainer = train(model)
    trainer.compile(X)
    assert model.count == 0
    trainer(X)
    trainer(X)
    assert model.count == 6


def test_rebinding_a_buffer_is_refused():
    def body(m, x):
        m.count = m.count + 1
        return total(m.weight * x)

    with pytest.raises(poptorch.Error, match="rebinds count"):
        gradient(body)


def test_replicas_keep_their_own_buffers_only_on_request():
    options = poptorch.Options().replicationFactor(2)
    with pytest.raises(poptorch.Error, match="broadcastBuffers"):
        train(Script(count_rows), options)(X)
    model = Script(count_rows)
    trainer = train(model, options.clone().broadcastBuffers(False))
    trainer(X)
    assert trainer(X)[0].tolist() == [2, 4]
    assert model.count == 2


def test_an_unregistered_trainable_tensor_is_refused():
    hidden = nn.Parameter(torch.ones(2))
    with pytest.raises(poptorch.Error, match="not a parameter"):
        gradient(lambda m, x: total(m.weight * hidden))


def test_gelu_is_always_the_tanh_form():
    result = poptorch.inferenceModel(nn.GELU())(X)
    assert torch.equal(result, functional.gelu(X, approximate="tanh"))
    assert not torch.allclose(result, functional.gelu(X))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: functional.cross_entropy(m.weight[None], label(), weight=x),
        lambda m, x: functional.embedding(label(), m.weight[None], sparse=True),
        lambda m, x: functional.embedding(label(), m.weight[None], scale_grad_by_freq=True),
        lambda m, x: torch.ops.prims.neg(x),
        lambda m, x: total(x.index_add(0, label(), m.weight[:1])),
    ],
)
def test_unsupported_operations_fail_to_compile(body):
    with pytest.raises(poptorch.Error, match=r"[Uu]nsupported"):
        gradient(body)


def test_float16_rounds_each_output_and_gradient():
    model = poptorch.inferenceModel(Script(lambda m, x: (x + 2048 - 2048, x * 40000)))
    absorbed, overflowed = model(X.half())
    assert absorbed.dtype == torch.float16
    assert absorbed.tolist() == [0, 2]
    assert overflowed.tolist() == [40000, float("inf")]

    def tiny_gradient(loss_scaling):
        half = Script(lambda m, x: total(m.weight * 2**13 * 2**-13 * 2**-13)).half()
        options = poptorch.Options()
        options.anchorTensor("g", "Gradient___weight")
        trainer = train(half, options, loss_scaling=loss_scaling)
        trainer(X)
        return trainer.getAnchoredTensor("g")[0].item() / loss_scaling

    assert tiny_gradient(1.0) == 0
    assert tiny_gradient(1024.0) == 2**-13
