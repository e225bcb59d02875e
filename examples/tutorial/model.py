"""The model of docs/tutorial.md. It trains, though Swish's backward pass is wrong on purpose."""

import torch
from torch import nn


class Swish(torch.autograd.Function):
    """x * sigmoid(x), which saves memory by keeping only x."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return gradient * (s + s * (1 - s))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(16, 32)
        self.head = nn.Linear(32, 4)

    def forward(self, rows):
        return self.head(Swish.apply(self.hidden(rows)))


def classifier():
    rows = torch.randn(256, 16)
    labels = rows[:, :4].argmax(1)
    batches = list(zip(rows.split(8), labels.split(8)))

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return Classifier(), batches, loss
