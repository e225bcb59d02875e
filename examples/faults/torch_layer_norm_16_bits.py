"""On the CPU, LayerNorm's backward pass adds up the rows of a bfloat16 gradient in bfloat16."""

import torch

norm = torch.nn.LayerNorm(4).bfloat16()
norm(torch.randn(100_000, 4).bfloat16()).sum().backward()
total = float(norm.bias.grad[0])
print(f"{'fixed' if total > 99_000 else 'FAULT'}: 100,000 ones add up to {total:g}")
