"""fp16 without ZeRO: backward does not scale the loss, and the step unscales the gradient."""

from deepspeed_on_cpu import conclude, engine_for, scalar, step

engine = engine_for(scalar(), stage=0, fp16={"enabled": True, "loss_scale": 128})
conclude("SGD's update is", step(engine), 1.0)
