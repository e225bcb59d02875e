"""On the CPU, fused SGD leaves most of a bfloat16 or float16 weight as it was."""

import torch

weight = torch.ones(100, dtype=torch.bfloat16)
weight.grad = torch.ones_like(weight)
torch.optim.SGD([weight], lr=0.5, fused=True).step()
unmoved = int((weight == 1).sum())
print(f"{'FAULT' if unmoved else 'fixed'}: {unmoved} of 100 elements did not move")
