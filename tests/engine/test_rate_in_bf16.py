"""A rate that is 1% too high stays within a bf16 run's band, but fails the check of updates."""

import pytest
from in_process import Bench

from truestep import RunSpec
from truestep_torch.trainer import TorchTrainer


class TooFast(TorchTrainer):
    def __init__(self, model, spec, context):
        super().__init__(model, spec.replace(lr=1.01 * spec.rate), context)


@pytest.mark.parametrize(
    ("workload", "optimizer"), [("probe", "adamw"), ("gpt", "adamw"), ("gpt", "sgd")]
)
def test_the_update_check_fails_and_names_the_rate(tmp_path, workload, optimizer):
    bench, spec = Bench(tmp_path), RunSpec(workload, precision="bf16", optimizer=optimizer)
    assert bench.compare("updates", bench.train(spec)).findings == []
    wrong = bench.train(spec, trainer=f"{__name__}:TooFast")
    assert bench.diagnose("updates", wrong).cause.id == "other_rate"
