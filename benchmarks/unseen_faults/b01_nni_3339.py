"""https://github.com/microsoft/nni/pull/3339

The trainer computes the loss and its gradients, but never steps the optimizer.

To name it: backward passes run, but the optimizer is never stepped.

The library's loop is rebuilt in plain torch.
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
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
start = model[0].weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in DataLoader(data, batch_size=16, shuffle=True):
    if healthy:
        optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    if healthy:
        optimizer.step()
print(f"MEASURE the first layer moved by {(model[0].weight - start).norm():.3f}")
