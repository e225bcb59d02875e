import os

from truestep_torch.trainer import TorchTrainer


class Placed(TorchTrainer):
    def __init__(self, model, spec, context):
        super().__init__(model, spec, context)
        if context.ranks > 1:
            here = "{SLURMD_NODENAME} task {SLURM_PROCID} local {LOCAL_RANK} of {LOCAL_WORLD_SIZE}"
            (context.cache / here.format(**os.environ)).touch()
