"""Models that use a large frozen weight in many ways, or that a copy would not equal."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 256
BUILT = []
SEEN = []


class Around(nn.Module):
    def __init__(self, frozen, use):
        super().__init__()
        BUILT.append(use)
        self.first, self.last = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 2)
        self.frozen, self.use = frozen.requires_grad_(False), use

    def forward(self, rows):
        return self.last(torch.tanh(getattr(self, self.use)(self.first(rows)))).square().mean()

    def called(self, x):
        return self.frozen(x.to(next(self.frozen.parameters()).dtype))

    def in_rows(self, x):
        return self.frozen(x[:, None].expand(-1, 3, -1)).mean(1)

    def as_an_image(self, x):
        return self.frozen(x[:, :, None, None]).flatten(1)

    def attending(self, x):
        both = torch.stack([x, x.sin()])
        return self.frozen(both, both, both)[0][0]

    def recurring(self, x):
        return self.frozen(x[None])[0][0]

    def looked_up(self, x):
        return F.linear(x + self.frozen(torch.arange(3)).sum(0), self.frozen.weight) / 30

    def normed(self, x):
        weight = self.frozen.weight
        return (weight[:, :] @ x.T).T / weight.norm(dim=1) + x @ weight.reshape(-1, WIDTH)

    def from_a_list(self, x):
        return x @ self.listed[0]

    def through_numpy(self, x):
        return x @ torch.from_numpy(self.frozen.weight.numpy())

    def clamped(self, x):
        self.frozen.weight.clamp_(-9, 9)
        return self.frozen(x)

    def with_what_was_seen(self, x):
        return self.frozen(x) + (self.seen.pop() if self.seen else 0)


def given(frozen=None, use="called"):
    return Around(frozen or nn.Linear(WIDTH, WIDTH), use), [torch.randn(16, 8)]


def linear():
    return given()


def without_bias():
    return given(nn.Linear(WIDTH, WIDTH, bias=False), "in_rows")


def convolution():
    return given(nn.Conv2d(WIDTH, WIDTH, 1), "as_an_image")


def attention():
    return given(nn.MultiheadAttention(WIDTH, 2), "attending")


def recurrent():
    return given(nn.LSTM(WIDTH, WIDTH), "recurring")


def table():
    return given(nn.Embedding(WIDTH, WIDTH), "looked_up")


def normed():
    return given(use="normed")


def listed():
    model, rows = given(use="from_a_list")
    model.listed = [model.frozen.weight]
    return model, rows


def through_numpy():
    return given(use="through_numpy")


def written():
    return given(use="clamped")


def with_a_closure():
    model, rows = given()
    model.frozen.register_forward_hook(lambda _, __, output: output * model.last.bias[0])
    return model, rows


def with_a_weights_hook():
    model, rows = given()
    model.first.weight.register_hook(torch.neg)
    return model, rows


def note(module, inputs):
    SEEN.append(inputs[0])


def with_a_global():
    model, rows = given(use="with_what_was_seen")
    model.seen = SEEN
    model.frozen.register_forward_pre_hook(note)
    return model, rows


def with_an_observer():
    model, rows = given()
    model.register_buffer("range", torch.empty(0))
    return model, rows


def leave_out_the_frozen(module, state, prefix, metadata):
    state.pop("frozen.weight", None)


def unsaved():
    model, rows = given()
    model._register_state_dict_hook(leave_out_the_frozen)
    return model, rows
