"""16 bits without ZeRO: initialize steps the optimizer on zeros, so Adam is one step ahead."""

from deepspeed_on_cpu import conclude, engine_for, scalar, step, torch

engine = engine_for(scalar(), stage=0, optimizer=torch.optim.Adam, bf16={"enabled": True})
conclude("Adam's first update is", step(engine), 1.0)
