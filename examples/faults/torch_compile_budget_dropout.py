"""With an activation memory budget, torch.compile's backward draws a new dropout mask."""

import torch
import torch._functorch.config

wrong = {}
for budget in (1.0, 0.0):
    torch._dynamo.reset()
    torch._functorch.config.activation_memory_budget = budget
    dropout = torch.compile(
        lambda rows: torch.nn.functional.dropout(rows, 0.5), backend="aot_eager_decomp_partition"
    )
    rows = torch.ones(10_000, requires_grad=True)
    output = dropout(rows)
    output.sum().backward()
    # On ones, the output and the gradient are both the scaled mask.
    wrong[budget] = (rows.grad != output).float().mean().item()
    print(f"budget {budget}: {wrong[budget]:.0%} of the mask differs in backward")
print("FAULT: backward uses another mask" if any(wrong.values()) else "fixed")
