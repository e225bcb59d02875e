"""On the CPU backend, GradScaler divides gradients by a scale that the loss never had."""

import tempfile

import cerebras.pytorch as cstorch
import torch

folder = tempfile.TemporaryDirectory()
cstorch.backend("CPU", artifact_dir=folder.name)
weight = torch.nn.Parameter(torch.ones(1))
optimizer = cstorch.optim.SGD([weight], lr=1.0)
scaler = cstorch.amp.GradScaler(loss_scale=1024.0)
scaler.scale(weight.sum()).backward()
scaler.unscale_(optimizer)
gradient = weight.grad.item()
print(f"FAULT: the gradient is 1/{1 / gradient:g}, not 1" if gradient != 1 else "fixed")
