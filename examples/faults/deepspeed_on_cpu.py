"""Lets DeepSpeed run on the CPU without compiling anything. The deepspeed_*.py scripts use it."""

import os
import sys
import tempfile

os.environ["DS_ACCELERATOR"] = "cpu"
for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
    os.environ.setdefault(name, value)

import deepspeed  # noqa: E402
import torch  # noqa: E402

deepspeed.utils.logger.setLevel("ERROR")
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.get_accelerator().is_fp16_supported = lambda: True
folder = tempfile.TemporaryDirectory()
store = None if "MASTER_PORT" in os.environ else f"file://{folder.name}/store"
deepspeed.init_distributed(
    "gloo",
    auto_mpi_discovery=False,
    init_method=store,
    rank=int(os.environ["RANK"]),
    world_size=int(os.environ["WORLD_SIZE"]),
)


def scalar(value=0.0):
    """A model of one weight, whose gradient is its input."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


def engine_for(model, stage, optimizer=torch.optim.SGD, lr=1.0, **config):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64},
        "zero_allow_untested_optimizer": True,
        **config,
    }
    optimizer = optimizer(model.parameters(), lr=lr)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine):
    """Take a step on a gradient of 1, and return how far the weight moved."""
    weight = engine.module.weight
    before = weight.item()
    engine.backward(engine(torch.ones(1, 1, dtype=weight.dtype)).float().sum())
    engine.step()
    return before - weight.item()


def conclude(what, found, right):
    is_right = torch.allclose(torch.tensor(found), torch.tensor(right), atol=0.02)
    print(f"{'fixed' if is_right else 'FAULT'}: {what} {found}, and should be {right}")
