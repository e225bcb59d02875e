"""A bf16 pipeline without ZeRO cannot load its own checkpoint."""

from deepspeed_on_cpu import deepspeed, engine_for, folder, scalar, torch

model = deepspeed.PipelineModule([scalar()], num_stages=1, loss_fn=lambda output, _: output.sum())
engine = engine_for(model, stage=0, bf16={"enabled": True})
engine.train_batch(iter([(torch.ones(1, 1).bfloat16(), torch.ones(1))]))
engine.save_checkpoint(folder.name)
try:
    engine.load_checkpoint(folder.name)
except KeyError as error:
    print(f"FAULT: load_checkpoint raises KeyError: {error}")
else:
    print("fixed")
