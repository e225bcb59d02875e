"""ZeRO 3 with non_reentrant_checkpoint: recomputing a block releases the weight that its last
layer's backward pass is about to use."""

from deepspeed_on_cpu import deepspeed, engine_for, torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Linear(4, 4)
        self.block = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(2)))

    def forward(self, rows):
        return deepspeed.checkpointing.non_reentrant_checkpoint(self.block, self.stem(rows)).sum()


released = {"stage": 3, "param_persistence_threshold": 0, "reduce_bucket_size": 64}
engine = engine_for(Model(), stage=3, zero_optimization={**released, "max_reuse_distance": 0})
try:
    for _ in range(3):
        engine.backward(engine(torch.ones(1, 4)))
        engine.step()
except RuntimeError as error:
    print(f"FAULT: backward raises: {error}")
else:
    print("fixed")
