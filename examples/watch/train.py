"""A training loop whose loss falls, though it learns from only a quarter of its data.

truestep watch -- python train.py
"""

import torch
from torch import nn

torch.manual_seed(0)
rows = torch.randn(4096, 16)
labels = rows[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for number, (x, y) in enumerate(zip(rows.split(8), labels.split(8)), 1):
    optimizer.zero_grad()  # it belongs after the step
    loss = nn.functional.cross_entropy(model(x), y)
    (loss / 4).backward()
    if number % 4 == 0:
        optimizer.step()
        print(f"loss {loss.item():.3f}")
