"""A pipeline's schedule divides all of `.grad` at each call, the earlier calls' share too."""

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
layer = torch.nn.Linear(1, 1, bias=False)
stage = PipelineStage(layer, 0, 1, torch.device("cpu"))
schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=lambda output, _: output.sum())
for _ in range(2):
    schedule.step(torch.ones(2, 1), target=torch.ones(2))
found = layer.weight.grad.item()
print(f"{'FAULT' if found != 2 else 'fixed'}: two calls with a gradient of 1 add up to {found}")
