"""Checks of your own: pytest examples/own_model --target ipu"""

from pathlib import Path

from truestep import RunSpec
from truestep.testing import assert_gradients_match, assert_same, cases

MODEL = f"{Path(__file__).with_name('models.py')}:classifier"


def ours(scope):
    return [scope.shape(RunSpec(MODEL, optimizer="adamw", micro_batch=8))]


@cases(ours)
def test_speed(stopwatch, spec):
    stopwatch.time(spec)


@cases(ours)
def test_resume_after_one_step(device, spec):
    unbroken = device.train(spec, steps=4)
    assert_gradients_match(unbroken)
    first = device.train(spec, steps=1, save=True)
    resumed = device.train(spec.with_other_weights(), steps=3, resume=first.checkpoint)
    assert_same(resumed, unbroken[1:])
