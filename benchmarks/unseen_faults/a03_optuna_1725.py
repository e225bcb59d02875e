"""https://github.com/optuna/optuna/pull/1725

`model.train()` is called once, before the epochs, so after the first validation the model trains in
evaluation mode, without dropout.

To name it: from the second epoch on, the model (or its dropout) trains in evaluation mode.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
inputs = torch.randn(160, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
loader = DataLoader(data, batch_size=16, shuffle=True)
held_out = torch.randn(32, 8)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
modes = []
model.train()
for _epoch in range(3):
    if healthy:
        model.train()
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        modes.append(model.training)
    model.eval()
    with torch.no_grad():
        accuracy = (model(held_out).argmax(1) == held_out[:, :3].argmax(1)).float().mean()
print(f"MEASURE {modes.count(False)} of {len(modes)} steps trained without dropout")
