"""https://github.com/official-stockfish/nnue-pytorch/pull/91

The function that gathers the parameters for the optimizer takes only linear layers, so BatchNorm is
not trained.

To name it: the BatchNorm's weight and bias are in no optimizer, or never change.

The fault is in the project's own code, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
inputs = torch.randn(128, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))


def gather(layers):
    for layer in layers:
        if healthy or isinstance(layer, nn.Linear):
            yield from layer.parameters()


groups = [{"params": gather(model[:-1]), "lr": 1e-2}, {"params": gather(model[-1:]), "lr": 1e-3}]
optimizer = torch.optim.RAdam(groups)
for x, y in DataLoader(data, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
print(f"MEASURE the BatchNorm's weight moved by {(model[1].weight - 1).norm():.1e}")
