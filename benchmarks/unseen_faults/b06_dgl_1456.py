"""https://github.com/dmlc/dgl/issues/1456

When validation stalls, the script works out a lower rate and logs it, but gives the optimizer the
old one.

To name it: the learning rate never falls, although the script means to lower it and says that it
did.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

healthy = "healthy" in sys.argv
torch.manual_seed(0)
users, ratings = torch.randn(96, 8), torch.randint(3, (96,))
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
rate, best, stalled, decays = 1e-2, float("inf"), 0, 0
optimizer = torch.optim.Adam(model.parameters(), lr=rate)
for _step in range(40):
    model.train()
    # As in the example, each step trains on all the data.
    x, y = users[:64], ratings[:64]
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        error = F.cross_entropy(model(users[64:]), ratings[64:]).item()
    best, stalled = min(best, error), 0 if error < best else stalled + 1
    if stalled > 5:
        lower = max(rate * 0.5, 1e-3)
        if healthy:
            rate = lower
        for group in optimizer.param_groups:
            group["lr"] = rate
        stalled, decays = 0, decays + 1
print(f"MEASURE after {decays} decays from 0.01, the rate is {optimizer.param_groups[0]['lr']}")
