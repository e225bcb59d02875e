"""An fp32 pipeline without ZeRO clips by the norm of its first stage alone. It starts 2 ranks."""

import os
import sys

if "RANK" not in os.environ:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    os.execv(sys.executable, [sys.executable, *torchrun, __file__])

from deepspeed_on_cpu import conclude, deepspeed, engine_for, scalar, torch

# The loss is first × second, so the gradients are 3 and 4, and their norm is 5.
first, second = scalar(4.0), scalar(3.0)
model = deepspeed.PipelineModule(
    [first, second], num_stages=2, loss_fn=lambda output, _: output.sum()
)
engine = engine_for(model, stage=0, gradient_clipping=1.0)
engine.train_batch(iter([(torch.ones(1, 1), torch.ones(1))]))
if engine.is_last_stage():
    conclude("the second stage's update is", 3.0 - second.weight.item(), 0.8)
