"""partition_activations spoils a checkpointed block's other arguments: it empties the caller's
float tensors, such as a mask that the next block needs, and gives each None back twice."""

from deepspeed_on_cpu import deepspeed, torch

counts, mask = [], torch.zeros(1, 4)


def block(*arguments):
    counts.append(len(arguments))
    return arguments[0] * 2


deepspeed.checkpointing.configure(None, partition_activations=True)
hidden = torch.ones(1, 4, requires_grad=True) * 3
output = deepspeed.checkpointing.checkpoint(block, hidden, mask, None)
shape = list(mask.shape)
output.sum().backward()
is_right = shape == [1, 4] and counts[0] == counts[1]
print(
    f"{'fixed' if is_right else 'FAULT'}: a mask of [1, 4] is {shape} after the block, which got "
    f"{counts[0]} arguments, and {counts[1]} when it was recomputed"
)
