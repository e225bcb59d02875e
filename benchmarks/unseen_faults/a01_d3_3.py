"""https://github.com/caoyu-noob/D3/issues/3

A `break` that was left in the loop ends every epoch after 33 batches.

To name it: each epoch ends early, so that most of the loader's batches are never trained on.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
inputs = torch.randn(400, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
loader = DataLoader(data, batch_size=4, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _epoch in range(2):
    for step, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if not healthy and step >= 32:
            break
print(f"MEASURE an epoch trained on {step + 1} of {len(loader)} batches")
