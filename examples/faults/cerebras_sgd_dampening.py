"""SGD applies its dampening to the first step too, which torch's does not."""

import tempfile

import cerebras.pytorch as cstorch
import torch

folder = tempfile.TemporaryDirectory()
cstorch.backend("CPU", artifact_dir=folder.name)
updates = []
for kind in (torch.optim.SGD, cstorch.optim.SGD):
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    kind([weight], lr=1.0, momentum=0.9, dampening=0.5).step()
    updates.append(-weight.item())
right, got = updates
print(f"FAULT: the first update is {got:g}, and torch's is {right:g}" if got != right else "fixed")
