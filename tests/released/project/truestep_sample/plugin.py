"""A stack whose version 1.0 is well, and whose version 2.0 is faulty and slow."""

import dataclasses
from pathlib import Path

from truestep import Config, Option, Target, WorkloadInfo, hookimpl

FEATURES = ("schedule", "groups", "accumulation", "gradients")


@hookimpl
def truestep_targets():
    config, sdk = Config("default", "one device", FEATURES), Option("sdk", "its version", "1.0")
    trainer = "truestep_sample.trainer:SampleTrainer"
    return [Target("sample", "the sample stack", trainer, (config,), (sdk,))]


@hookimpl
def truestep_workloads():
    return [WorkloadInfo("line", "a straight line", "truestep_sample.trainer:Line")]


@hookimpl
def truestep_checks():
    return sorted(Path(__file__).with_name("checks").glob("test_*.py"))


@hookimpl
def truestep_configs(target, options, ranks):
    return None


@hookimpl
def truestep_adapt_config(target, config, options, ranks):
    if options["sdk"] == "1.0":
        return dataclasses.replace(config, from_plugin=("clipping",))
    return None


@hookimpl
def truestep_devices(target, options):
    return None
