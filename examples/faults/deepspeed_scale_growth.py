"""The step on which the dynamic loss scale doubles is unscaled by the new scale, so it is half."""

from deepspeed_on_cpu import conclude, engine_for, scalar, step

fp16 = {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 2}
engine = engine_for(scalar(), stage=1, fp16=fp16)
conclude("SGD's updates are", [step(engine) for _ in range(4)], [1.0] * 4)
