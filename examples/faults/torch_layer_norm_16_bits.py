"""On the CPU, LayerNorm's backward pass adds up the rows of a bfloat16 gradient in bfloat16."""

import torch

torch.set_num_threads(1)
norm = torch.nn.LayerNorm(4).bfloat16()
norm(torch.randn(4096, 4).bfloat16()).sum().backward()
total = float(norm.bias.grad[0])
print(f"{'fixed' if total == 4096 else 'FAULT'}: the bias's gradient is {total:g}, of 4096 ones")
