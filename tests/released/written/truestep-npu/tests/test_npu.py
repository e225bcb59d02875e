"""Checks that only this stack needs, written as truestep's own suites are."""

from truestep import RunSpec
from truestep.testing import assert_gradients_match, assert_updates_match, cases


@cases(lambda scope: [scope.shape(RunSpec("gpt", optimizer="adamw", micro_batch=7))])
def test_an_odd_batch_trains_as_on_the_cpu(device, spec):
    trace = device.train(spec, steps=3)
    assert_gradients_match(trace)
    assert_updates_match(trace)
