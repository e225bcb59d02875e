import json
import os

from truestep_torch.trainer import TorchTrainer


class Telling(TorchTrainer):
    def __init__(self, model, spec, context):
        super().__init__(model, spec, context)
        (context.cache / f"rank{context.rank}.json").write_text(json.dumps(dict(os.environ)))
