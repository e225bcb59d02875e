"""A target with two devices, whose configurations need one, two or three of them."""

from truestep import Config, Devices, Target, hookimpl

NEEDS = {"a": 1, "b": 1, "both": 2, "three": 3}


@hookimpl
def truestep_targets():
    configs = tuple(Config(name, devices=count) for name, count in NEEDS.items())
    return [Target("tenant", "takes devices", "testbed.tenant_trainer:Tenant", configs)]


@hookimpl
def truestep_devices():
    return Devices("npu", ("printf", "npu A\\nnpu B\\n"), r"^npu (\w)", "NPUS")
