"""ZeRO 3 keeps the gradient of a layer that a step does not use, and applies it again."""

from deepspeed_on_cpu import conclude, deepspeed, engine_for, scalar, torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = scalar(), scalar()

    def forward(self, rows, detour):
        return (self.always(rows) + (self.sometimes(rows) if detour else 0)).sum()


engine = engine_for(Model(), stage=3)
for detour in (True, False, False):
    engine.backward(engine(torch.ones(1, 1), detour))
    engine.step()
weight = deepspeed.utils.safe_get_full_fp32_param(engine.module.sometimes.weight)
conclude("the weight that one step of SGD used is", weight.item(), -1.0)
