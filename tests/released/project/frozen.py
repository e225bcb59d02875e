"""A model whose frozen weight is large enough for its trace to have format 2."""

import torch
from torch import nn


def model():
    table = nn.Embedding.from_pretrained(torch.linspace(-1, 1, 8).repeat(8192, 1))
    batches = [(torch.randint(8192, (4,)), torch.randint(3, (4,))) for _ in range(8)]

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return nn.Sequential(table, nn.Linear(8, 3)), batches, loss
