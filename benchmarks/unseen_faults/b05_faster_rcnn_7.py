"""https://github.com/potterhsu/easy-faster-rcnn.pytorch/issues/7

A warm-up scales what `MultiStepLR.get_lr` returns. Since torch 1.1 that is the current rate and not
the base rate, so the factors compound and the rate falls to nothing.

To name it: the learning rate collapses towards zero, to a third at each step, during what should be
a warm-up.

The fault is in the project's own scheduler, which is written again here on the installed torch.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)


class WarmUp(torch.optim.lr_scheduler.MultiStepLR):
    def get_lr(self):
        share = 1 / 3 + 2 / 3 * min(self.last_epoch / 500, 1)
        if healthy:
            drops = sum(self.last_epoch >= milestone for milestone in self.milestones)
            return [rate * share * self.gamma**drops for rate in self.base_lrs]
        return [rate * share for rate in super().get_lr()]


inputs = torch.randn(320, 8)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=5e-4)
schedule = WarmUp(optimizer, milestones=[50000, 70000])
for x, y in DataLoader(data, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    schedule.step()
print(f"MEASURE after 20 steps of warming up to 1e-3, the rate is {schedule.get_last_lr()[0]:.1e}")
