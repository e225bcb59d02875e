"""A target whose speed is set from outside, so that it does not depend on the machine."""

from truestep import Config, Target, hookimpl


@hookimpl
def truestep_targets():
    config = Config("default", from_stack=("gradients", "accumulation"))
    return [Target("paced", "each step sleeps", "testbed.paced_trainer:Paced", (config,))]
