"""https://github.com/AlignmentResearch/tuned-lens/issues/113

The data runs out before the steps that were asked for, and the trainer ends without a word.

To name it: training stopped short of its planned steps (or of its schedule's end) when the data ran
out.

The fault is in the project's own loop, which is written again here on a small model.
"""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
STEPS = 30
inputs = torch.randn(240 if healthy else 80, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
loader = DataLoader(data, batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
for x, y in itertools.islice(loader, STEPS):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    schedule.step()
print(f"MEASURE {schedule.last_epoch} of {STEPS} steps were taken")
