"""AutoTP in 16 bits without ZeRO clips by the norm of rank 0's part alone. It starts 2 ranks."""

import os
import sys

if "RANK" not in os.environ:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    os.execv(sys.executable, [sys.executable, *torchrun, __file__])

from deepspeed_on_cpu import conclude, engine_for, torch

# Each rank gets one weight. The gradients are the inputs 3 and 4, so their norm is 5.
model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
torch.nn.init.zeros_(model[0].weight)
plan = [{"patterns": [r".*weight$"], "partition_type": "row"}]
split = {"autotp_size": 2, "tp": {"tp_grain_size": 1}}
split["partition_config"] = {"use_default_specs": False, "layer_specs": plan}
engine = engine_for(
    model, stage=0, gradient_clipping=1.0, bf16={"enabled": True}, tensor_parallel=split
)
engine.first_dataloader_check.remove()  # a rank gives only its own part of the input
own = 3.0 + engine.global_rank
engine.backward(engine(torch.full((1, 1), own, dtype=torch.bfloat16)).float().sum())
engine.step()
if engine.global_rank == 0:
    conclude("the first weight's update is", -model[0].weight.item(), 0.6)
