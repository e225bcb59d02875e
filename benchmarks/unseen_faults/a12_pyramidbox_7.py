"""https://github.com/Goingqs/PyramidBox/issues/7

The loop computes the loss and steps the optimizer, but never calls `backward`.

To name it: the optimizer steps without gradients, since no backward pass is run.

The fault is in the project's own loop, which is written again here on a small model.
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
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
for x, y in DataLoader(data, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    if healthy:
        loss.backward()
    optimizer.step()
print(f"MEASURE the first layer moved by {(model[0].weight - start).norm():.3f}")
