"""https://github.com/wkentaro/pytorch-fcn/issues/57

Validation runs inside the epoch, at iteration 0 and at intervals, and leaves the model in
evaluation mode until the next epoch begins.

To name it: after a validation, the model (or its dropout) trains in evaluation mode.

The fault is in the project's own loop, which is written again here on a small model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

healthy = "healthy" in sys.argv
torch.manual_seed(0)
images = torch.randn(10, 3, 8, 8)
loader = DataLoader(TensorDataset(images, images.argmax(1)), batch_size=1, shuffle=True)
held_out = torch.randn(2, 3, 8, 8)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Dropout2d(), nn.Conv2d(16, 3, 1)
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.99)


def validate():
    model.eval()
    with torch.no_grad():
        loss = F.cross_entropy(model(held_out), held_out.argmax(1))
    if healthy:
        model.train()
    return loss


modes = []
for _epoch in range(3):
    model.train()
    for x, y in loader:
        if len(modes) % 16 == 0:
            validate()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        modes.append(model.training)
print(f"MEASURE {modes.count(False)} of {len(modes)} steps trained without dropout")
