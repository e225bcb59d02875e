"""Models with a backward pass of their own, random draws or near ties, as users write them."""

import functools
import types

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def rows(*shape):
    return [(torch.randn(8, *shape), torch.randint(3, (8,))) for _ in range(8)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.stem, self.inner, self.head = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        self.middle = middle

    def forward(self, x):
        return self.head(self.middle(self, self.stem(x)))


def around(middle):
    return lambda: (Around(middle), rows(6), classify)


def function(name, forward, backward):
    def saving(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    def using(ctx, gradient):
        return backward(gradient, *ctx.saved_tensors)

    methods = {"forward": staticmethod(saving), "backward": staticmethod(using)}
    apply = type(name, (torch.autograd.Function,), methods).apply  # bound early, as models do
    return lambda model, x: model.inner(apply(x))


def in_numpy(x):
    return torch.from_numpy(numpy.tanh(x.detach().numpy()))


right_function = around(function("Cube", lambda x: x**3, lambda g, x: 3 * g * x * x))
wrong_function = around(function("Cube", lambda x: x**3, lambda g, x: 2.97 * g * x * x))
straight_through = around(function("Step", lambda x: (x > 0).to(x.dtype), lambda g, x: g))
reversal = around(function("Reverse", lambda x: x.view_as(x), lambda g, x: -g))
through_numpy = around(function("Tanh", in_numpy, lambda g, x: g / x.cosh() ** 2))
_IMAGINARY = types.SimpleNamespace(inner=torch.imag)
_rotated = function(
    "Rotated", lambda x: torch.from_numpy(1j * x.detach().numpy()), lambda g, x: g.imag.clone()
)
complex_through_numpy = around(lambda model, x: model.inner(_rotated(_IMAGINARY, x)))
scaled_by_an_item = around(
    function("Times", lambda x: x * x.sum().item(), lambda g, x: g * x.sum() + (g * x).sum())
)


def stopped(model, x):
    with torch.no_grad():
        size = x.abs().amax(1, keepdim=True)
    hidden = model.inner(x / size + x.detach()).tanh()
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient / 2)
    return hidden


def recomputed(block, reentrant):
    return around(
        lambda model, x: checkpoint(functools.partial(block, model), x, use_reentrant=reentrant)
    )


def forgetful(model, x):
    is_backward = torch._C._current_graph_task_id() != -1
    return (model.inner(x) * (1.1 if is_backward else 1.0)).tanh()


def stops_gradients(model, x):
    with torch.no_grad():
        size = x.abs().amax(1, keepdim=True)
    return model.inner(x / size + x.detach()).tanh()


right_recompute = recomputed(stopped, reentrant=False)
right_reentrant = recomputed(stops_gradients, reentrant=True)
wrong_recompute = recomputed(forgetful, reentrant=False)
wrong_reentrant = recomputed(forgetful, reentrant=True)
lost_in_recompute = around(lambda m, x: x + checkpoint(m.inner, x.detach(), use_reentrant=True))
detached = around(lambda model, x: model.inner(x.detach()))
float32_only = around(lambda model, x: model.inner((x @ torch.eye(16).flip(0)).tanh()))
noisy = around(lambda model, x: model.inner(x + torch.randn_like(x) * numpy.random.rand()).tanh())


def _penalised(model, batch):
    x = (batch[0] * torch.rand_like(batch[0])).requires_grad_()
    with torch.enable_grad():
        score = model(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score / 8 + slope.square().sum()


def gradient_penalty():
    return Around(lambda model, x: model.inner(x.tanh()).sigmoid()), rows(6), _penalised


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.head = nn.Linear(6, 12), nn.Linear(6, 3)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(12))
        with torch.no_grad():  # so that ties are near
            self.router.weight.mul_(0.02)
            self.router.bias.fill_(1)

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).topk(1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if len(chosen := (choice[:, 0] == number).nonzero()[:, 0]):
                mixed[chosen] = (expert(x[chosen]) * weight[chosen]).to(x.dtype)
        return self.head(mixed)


def experts():
    return Experts(), rows(6), classify


class Reversible(torch.autograd.Function):
    """Gives its layer's parameters their gradients by itself, as Reformer does."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.save_for_backward(x)
        ctx.layer = layer
        return layer(x @ torch.eye(16))

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return x.grad, None


def attends_to_one_key(model, x):
    query, key = model.inner(x).view(-1, 1, 2, 8), x.view(-1, 1, 2, 8)[:, :, :1]
    return F.scaled_dot_product_attention(query, key, key.tanh()).flatten(1)


def masks_a_whole_row(model, x):
    """In float64 its loss is finite, and its gradients are not."""
    mask = torch.tensor([[0], [torch.finfo(x.dtype).min]], dtype=x.dtype)
    shares = (model.inner(x).view(-1, 2, 8) + mask).softmax(-1, dtype=torch.float32)
    return x + shares[:, 0].repeat(1, 2)


reversible = around(lambda model, x: Reversible.apply(x, model.inner))
one_key, masked_row = around(attends_to_one_key), around(masks_a_whole_row)


class Crossed(torch.autograd.Function):
    """Gives each half of its input the gradient of the other."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.roll(16, -1)


def crossing(second):
    def middle(model, x):
        one, other = Crossed.apply(torch.cat([x, second(x)], -1)).chunk(2, -1)
        return one.tanh() + model.inner(other)

    return around(middle)


crossed_copies, crossed_near_copies = crossing(lambda x: x), crossing(lambda x: 1.01 * x)
