"""Faults of torch's CPU kernels on strided tensors and on long sums in 16 bits."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)


def show(what, found, right):
    is_right = torch.allclose(found.float(), right.float(), rtol=0.02, atol=1e-3)
    print(f"{'fixed' if is_right else 'FAULT'}: {what}")


repeated = torch.randn(1, 49).expand(39, 49)
show("the median along an expanded dimension", repeated.median(0).values, repeated[0])

ones = torch.ones(4096, 1, 1, dtype=torch.bfloat16)
show("addbmm of 4,096 ones in bfloat16", torch.addbmm(0 * ones[0], ones, ones), torch.tensor(4096))

row = torch.ones(1, 1, 1, 4096, dtype=torch.bfloat16)
pooled = F.adaptive_avg_pool3d(row, (1, 1, 2))
show("adaptive_avg_pool3d of ones in bfloat16", pooled, torch.ones(()))
