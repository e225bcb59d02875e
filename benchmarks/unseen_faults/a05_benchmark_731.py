"""https://github.com/pytorch/benchmark/pull/731

The training batches are built with the evaluation's batch size.

To name it: the training batch has 4 rows where 32 were asked for.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
train_bs, eval_bs = 32, 4
inputs = torch.randn(256, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
loader = DataLoader(data, batch_size=train_bs if healthy else eval_bs, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y in loader:
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
print(f"MEASURE a training batch has {len(x)} rows, and train_bs is {train_bs}")
