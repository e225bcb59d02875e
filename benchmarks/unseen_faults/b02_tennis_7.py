"""https://github.com/yastrebksv/TennisCourtDetector/issues/7

The trainer has no `optimizer.zero_grad()`, so the gradients pile up.

To name it: the gradients of earlier steps are still there, since `zero_grad` is never called.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

healthy = "healthy" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(8), nn.Conv2d(8, 2, 3, padding=1)
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
for _step in range(8):
    frames = torch.rand(2, 3, 12, 12)
    F.mse_loss(model(frames).sigmoid(), (frames[:, :2] > 0.9).float()).backward()
    optimizer.step()
    norm = model[3].bias.grad.norm().item()
    if healthy:
        optimizer.zero_grad()
print(f"MEASURE the last bias's last gradient has a norm of {norm:.2f}")
