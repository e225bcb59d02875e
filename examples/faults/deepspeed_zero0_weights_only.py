"""16 bits without ZeRO: a load without optimizer state leaves the old master weights in place."""

from deepspeed_on_cpu import conclude, engine_for, folder, scalar, step

engine_for(scalar(5.0), stage=0, bf16={"enabled": True}).save_checkpoint(folder.name)
engine = engine_for(scalar(1.0), stage=0, lr=0.0, bf16={"enabled": True})
engine.load_checkpoint(folder.name, load_optimizer_states=False)
step(engine)
conclude("after a step at rate 0 the loaded weight is", engine.module.weight.item(), 5.0)
