"""Reading an optimizer for a distributed checkpoint, before its first step, takes a step."""

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

updates = {}
for way in ("left alone", "read first"):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    if way == "read first":
        get_optimizer_state_dict(model, optimizer)
    model(torch.ones(1)).backward()
    optimizer.step()
    updates[way] = -model.weight.item()
    print(f"{way}: first update {updates[way]:.3f}, step {optimizer.state[model.weight]['step']:g}")
factor = updates["read first"] / updates["left alone"]
print(f"FAULT: the first update is ×{factor:.3f}" if abs(factor - 1) > 1e-6 else "fixed")
