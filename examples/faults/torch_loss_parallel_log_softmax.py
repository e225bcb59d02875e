"""Under loss_parallel, the backward pass of log_softmax hands on its gradient unchanged."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
plain = torch.tensor([[1.0, 2.0, 3.0]], requires_grad=True)
split = distribute_tensor(plain.detach(), init_device_mesh("cpu", (1,)), [Shard(1)])
plain.log_softmax(1).sum().backward()
with loss_parallel():
    split.requires_grad_().log_softmax(1).sum().backward()
found = split.grad.full_tensor()
print(f"{'fixed' if torch.allclose(found, plain.grad) else 'FAULT'}: {found}, not {plain.grad}")
