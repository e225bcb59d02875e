"""A DeepSpeed script for `truestep watch`, on the CPU. Its first word is the config, as JSON."""

import json
import sys

import deepspeed
import torch
from torch import nn

vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None  # minutes to compile
deepspeed.get_accelerator().is_fp16_supported = lambda: True


def engine_for(settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 15), nn.Tanh(), nn.Linear(15, 1), nn.Linear(1, 3))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if stages := settings.pop("stages", 0):
        model = deepspeed.PipelineModule(
            list(model), stages, loss_fn=error, partition_method="uniform"
        )
        groups = list(model.parameters())
    zero = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_force_ds_cpu_optimizer": False,
        **settings,
        "zero_optimization": {**zero, **settings.get("zero_optimization", {})},
    }
    given = {"optimizer": torch.optim.AdamW(groups, lr=0.01)}
    given = {"model_parameters": groups} if "optimizer" in config else given
    return deepspeed.initialize(model=model, config=config, **given)[0]


def error(logits, labels):
    return nn.functional.cross_entropy(logits.float(), labels) / (2 if "halved" in sys.argv else 1)


def batch_of(engine, number):
    replica = torch.distributed.get_rank(getattr(engine, "data_parallel_group", None))
    inputs = torch.randn(4, 6, generator=torch.Generator().manual_seed(1000 * replica + number))
    return inputs.to(engine.get_data_types()[0]), inputs[:, :3].argmax(1)


def loss_of(engine, number):
    inputs, labels = batch_of(engine, number)
    return error(engine(inputs), labels)


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    engine = engine_for(json.loads(next(word for word in sys.argv if word.startswith("{"))))
    batches = (batch_of(engine, number) for number in range(1000))
    while engine.pipeline_parallelism:
        engine.train_batch(batches)
    for number in range(1000):
        engine.backward(loss_of(engine, number))
        engine.step()
