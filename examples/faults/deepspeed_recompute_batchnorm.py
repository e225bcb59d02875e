"""deepspeed.checkpointing updates BatchNorm's running statistics twice for one batch."""

from deepspeed_on_cpu import conclude, deepspeed, torch

norm = torch.nn.BatchNorm1d(1)
rows = torch.ones(4, 1, requires_grad=True)
deepspeed.checkpointing.non_reentrant_checkpoint(norm, rows).sum().backward()
conclude("the running mean is", norm.running_mean.item(), 0.1)
