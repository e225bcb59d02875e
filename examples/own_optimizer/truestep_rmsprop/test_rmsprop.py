"""The plugin's own check, which joins the suites."""

from truestep import RunSpec
from truestep.testing import assert_updates_match, cases


def with_rmsprop(scope):
    spec = RunSpec("gpt", optimizer="rmsprop", schedule="cosine", groups=True, clip=0.5)
    return [scope.shape(spec)]


@cases(with_rmsprop)
def test_updates(device, spec):
    assert_updates_match(device.train(spec, steps=4))
