"""https://github.com/pytorch/pytorch/issues/181723

`make_graphed_callables` returns its static gradient buffer, which autograd keeps as `.grad`. The
next micro-batch overwrites it, so the sum is twice the second gradient.

To name it: the graphed weight's accumulated gradient is not the sum of its micro-batches'
gradients, since the first is overwritten.

CUDA graphs need a GPU, so their autograd function and its static buffer are rebuilt in plain torch.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

healthy = "healthy" in sys.argv
torch.manual_seed(0)
first, head = nn.Linear(8, 16, bias=False), nn.Linear(16, 1)
static = torch.zeros_like(first.weight)


class Graphed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        static.copy_(grad.T @ ctx.saved_tensors[0])
        return None, static.clone() if healthy else static.detach()


optimizer = torch.optim.AdamW([*first.parameters(), *head.parameters()], lr=1e-2)
for _step in range(8):
    optimizer.zero_grad()
    batches = torch.randn(2, 8, 8)
    for x in batches:
        output = head(Graphed.apply(x, first.weight).tanh())
        (F.mse_loss(output, x[:, :1]) / 2).backward()
    optimizer.step()

shared = first.weight.grad.data_ptr() == static.data_ptr()
print(f"MEASURE .grad is the buffer that each micro-batch overwrites: {shared}")
