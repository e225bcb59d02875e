"""Small loops whose losses have right and wrong targets. Each function gives one step's loss."""

import types

import torch
import torch.nn.functional as F
from torch import nn

WORDS, ROWS, LENGTH, WIDTH = 40, 4, 12, 8
PAD, END = 0, 1


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(eos_token_id=END)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, attention_mask=None, answer=None, hidden=False):
        states = self.embed(input_ids).cumsum(1)
        if answer is not None:
            states = states[:, -1:] + self.embed(answer)
        return states if hidden else self.head(states)


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, head, targets):
        ctx.save_for_backward(rows, head, targets)
        return F.cross_entropy(rows @ head.T, targets)

    @staticmethod
    def backward(ctx, gradient):
        rows, head, targets = ctx.saved_tensors
        slope = ((rows @ head.T).softmax(1) - F.one_hot(targets, WORDS)) * gradient / len(rows)
        return slope @ head, slope.T @ rows, None


def train(loss_of, *args):
    torch.manual_seed(0)
    model = Decoder()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for model.step in range(5):
        loss_of(model, *args).backward()
        optimizer.step()
        optimizer.zero_grad()


def text(length=LENGTH):
    return torch.randint(2, WORDS, (ROWS, length))


def padded(pad=PAD):
    """Texts with their ends, and the mask."""
    places, lengths = torch.arange(LENGTH), torch.tensor([[4], [7], [9], [LENGTH]])
    mask = places < lengths
    return text().masked_fill(places == lengths - 1, END).masked_fill(~mask, pad), mask.long()


def entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def shifted(model, shift, form):
    """The data is shifted by `shift - 1`, and the loss once more."""
    whole = text(LENGTH + 4)
    inputs, labels = whole[:, 2:-2], whole[:, 1 + shift :][:, :LENGTH]
    states, targets = model(inputs, hidden=True)[:, :-1], labels[:, 1:]
    if form == "fused":
        return FusedLoss.apply(states.flatten(0, 1), model.head.weight, targets.flatten())
    if form == "picked":
        keep = torch.rand(targets.shape) < 0.8
        return entropy(model.head(states[keep]), targets[keep])
    if form == "chunks":
        parts = zip(states.flatten(0, 1).split(16), targets.flatten().split(16))
        return sum(entropy(model.head(own), right) for own, right in parts) / 3
    logits = model.head(states)
    if form == "gather":
        return -logits.log_softmax(-1).gather(-1, targets[..., None]).mean()
    if form == "rewards":
        chosen = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        return -((chosen - chosen.detach()).exp() * torch.randn(ROWS, 1)).mean()
    return F.cross_entropy(logits.transpose(1, 2), targets, label_smoothing=0.1)


def in_columns(model, shift):
    whole = text(LENGTH + 2).T
    return entropy(model.head(model.embed(whole[:LENGTH]).cumsum(0)), whole[shift:][:LENGTH])


def with_a_further_head(model):
    logits = model(tokens := text())
    return sum(entropy(logits[:, :-n], tokens[:, n:]) for n in (1, 2)) / 2


def skips_beside_another_term(model):
    logits = model(tokens := text())
    beside = logits.square().mean()
    return entropy(logits[:, :-2], tokens[:, 2:]) + 0.1 * beside


def after_a_prefix(model):
    states = model(tokens := text(), hidden=True)
    logits = model.head(torch.cat([torch.ones(ROWS, 3, WIDTH), states], 1))
    return entropy(logits[:, 2:-1], tokens)


def classifies(model):
    """The label of a row happens to be one of its tokens."""
    tokens = torch.cat([text(), text()])
    return entropy(model.head(model(tokens, hidden=True)[:, 0]), tokens[:, 2])


def masked_model(model):
    tokens, chosen = text(), torch.rand(ROWS, LENGTH) < 0.4
    hidden = chosen & (torch.rand(ROWS, LENGTH) < 0.8)
    return entropy(model(tokens.masked_fill(hidden, END)), tokens.masked_fill(~chosen, -100))


def with_padding(model, fault, has_mask=True):
    tokens, mask = padded(END if fault in ("no_end", "pads_with_end") else PAD)
    ignored = {"padding": mask < 0, "no_end": tokens == END, "nothing": mask >= 0}
    labels = tokens.masked_fill(ignored.get(fault, mask == 0), -100)
    mask = 1 - mask if fault == "inverse_mask" else mask
    logits = model(tokens, attention_mask=mask if has_mask else None)
    return entropy(logits[:, :-1], labels[:, 1:])


def translates(model, counts_padding):
    (source, source_mask), (labels, mask) = (own.flip(0) for own in padded()), padded()
    inputs = F.pad(labels[:, :-1], (1, 0), value=PAD)
    labels = labels if counts_padding else labels.masked_fill(mask == 0, -100)
    return entropy(model(source, attention_mask=source_mask, answer=inputs), labels)


def squashed(model, first, second):
    scores = getattr(torch, first)(model(text())[:, -1], *[-1] * (first != "sigmoid"))
    if second == "sigmoid":
        return F.binary_cross_entropy_with_logits(scores, torch.rand(scores.shape).round())
    return entropy(scores, text()[:, 0])


def paired(model, form):
    scores, right = model(text())[:, -1, :1], torch.randn(ROWS)
    return {
        "mse": lambda: F.mse_loss(scores, right),
        "by_hand": lambda: (scores - right).pow(2).mean(),
        "weights": lambda: (scores[:, 0].square() * right.abs()[:, None]).mean(),
        "right": lambda: (scores[:, 0] - right).pow(2).mean(),
        "ranking": lambda: (scores - scores.T - (right[:, None] - right)).pow(2).mean(),
        "transport": lambda: ((scores - right).pow(2) * torch.rand(ROWS, ROWS)).mean(),
        "kernel": lambda: -(-(scores - right).pow(2)).exp().mean(),
    }[form]()


def rewarded(model, idle_steps):
    logits = model(tokens := text())
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return -(chosen * torch.randn(ROWS, 1) * (model.step not in idle_steps)).mean()


def within_its_margin(model):
    return (model(text()) - 100).relu().mean()
