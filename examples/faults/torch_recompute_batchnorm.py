"""torch.utils.checkpoint updates BatchNorm's running statistics twice for one batch."""

import torch
from torch.utils.checkpoint import checkpoint

rows = torch.ones(4, 1, requires_grad=True)
means = {}
for way in ("plain", "reentrant", "non-reentrant"):
    norm = torch.nn.BatchNorm1d(1)
    output = (
        norm(rows) if way == "plain" else checkpoint(norm, rows, use_reentrant=way == "reentrant")
    )
    output.sum().backward()
    means[way] = norm.running_mean.item()
    print(f"{way}: running mean {means[way]:.2f} after {norm.num_batches_tracked} batches")
print("FAULT: recompute changes the statistics" if len(set(means.values())) > 1 else "fixed")
