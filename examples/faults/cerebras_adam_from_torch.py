"""AdamW converts torch's step count to a bias correction that is one step behind."""

import tempfile

import cerebras.pytorch as cstorch
import torch

folder = tempfile.TemporaryDirectory()
cstorch.backend("CPU", artifact_dir=folder.name)
weight = torch.nn.Parameter(torch.ones(1))
weight.grad = torch.ones(1)
from_torch, native = torch.optim.AdamW([weight]), cstorch.optim.AdamW([weight])
for _ in range(3):
    from_torch.step()
    native.step()
converted = cstorch.optim.AdamW([weight])
groups = converted.state_dict()["param_groups"]
converted.load_state_dict({"state": from_torch.state_dict()["state"], "param_groups": groups})
got, right = (optimizer.state[weight]["beta1_power"].item() for optimizer in (converted, native))
print(f"FAULT: beta1_power is {got:.4f}, not {right:.4f}" if abs(got - right) > 1e-6 else "fixed")
