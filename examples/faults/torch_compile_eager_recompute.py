"""Under torch.compile's backend `eager`, a checkpointed BatchNorm raises in the backward pass."""

import torch
from torch.utils.checkpoint import checkpoint

norm = torch.nn.BatchNorm1d(3)
# Dynamo makes the counter of batches an input of the checkpoint, and the block then changes it.
block = torch.compile(lambda rows: checkpoint(norm, rows, use_reentrant=False), backend="eager")
try:
    block(torch.randn(4, 3, requires_grad=True)).square().sum().backward()
except RuntimeError as error:
    print(f"FAULT: {str(error).partition('. Hint')[0]}")
else:
    print("fixed")
