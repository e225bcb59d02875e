import dataclasses

from truestep import Config, Target, hookimpl
from truestep_ipu.plugin import IPU
from truestep_torch.plugin import CPU

from .catalog import FALSE_CLAIMS, FAULTS, IPU_FAULTS, NEAR_MISSES, ON_RANKS


def _like(target, name, new_name, claims=(), **changes):
    config = next(config for config in target.configs if config.name == name)
    # Without the claim, two runs that differ have to be judged against the noise.
    features = tuple(feature for feature in config.from_stack if feature != "bit_exact")
    features += (*claims, *FALSE_CLAIMS.get(new_name, ()))
    changes.update(variants={}, own_cases=(), own_cases_full=())
    return dataclasses.replace(config, name=new_name, from_stack=features, **changes)


def _first_takes_the_slow(target):
    first, *others = target.configs
    first = dataclasses.replace(first, takes=("new_process", "bert_pretraining"))
    others = (dataclasses.replace(config, takes=()) for config in others)
    return dataclasses.replace(target, configs=(first, *others))


APPLIANCE_FEATURES = ("bf16", "schedule", "groups", "clipping", "accumulation", "dropout")


@hookimpl
def truestep_targets():
    faults = dict.fromkeys(fault.name for fault in FAULTS)
    targets = [
        Target(
            "faulty",
            "plain PyTorch with one planted fault to a configuration",
            "testbed.faults:Faulty",
            tuple(_like(CPU, "ddp" if n in ON_RANKS else "eager", n) for n in faults),
        ),
        Target(
            "near_miss",
            "plain PyTorch with one algorithm that is nearly right to a configuration",
            "testbed.near_misses:NearMiss",
            tuple(_like(CPU, "eager", fault.name) for fault in NEAR_MISSES),
        ),
        Target(
            "faulty_ipu",
            "the IPU plugin with one planted fault to a configuration",
            "testbed.ipu_faults:FaultyIpu",
            tuple(_like(IPU, "pipelined", fault.name, min_accumulation=5) for fault in IPU_FAULTS),
            IPU.options,
        ),
        Target(
            "faulty_ranks",
            "DDP that loses its optimizer on a load",
            "testbed.faults:ForgetfulDdp",
            (_like(CPU, "ddp", "ddp"),),
        ),
        Target(
            "half_reader", "rounds the plain weights that it reads", "testbed.faults:HalfReader"
        ),
        Target(
            "jittery",
            "healthy, and never the same twice",
            "testbed.odd:Jittery",
            (_like(CPU, "eager", "default"),),
        ),
        Target(
            "wide_frozen",
            "narrows only the weights that it trains",
            "testbed.odd:WideFrozen",
            (Config("default", from_stack=("bf16", "gradients")),),
        ),
        Target(
            "late_mean",
            "divides by the accumulation last",
            "testbed.odd:LateMean",
            (Config("default", from_stack=(*APPLIANCE_FEATURES, "gradients")),),
        ),
        Target(
            "careful",
            "renames finished checkpoints, and verifies them",
            "testbed.odd:Careful",
            (_like(CPU, "eager", "default", ("atomic_saves", "detects_corruption")),),
        ),
        Target(
            "hiding",
            "hides a failed save or load, and crashes later",
            "testbed.odd:Hiding",
            (_like(CPU, "eager", "default", ("atomic_saves",)),),
        ),
        Target(
            "unruly",
            "floods, babbles or runs out of memory on the awkward workload",
            "testbed.odd:Fragile",
            tuple(map(Config, ("flood", "garbage", "wrong_reply", "memory", "stuck"))),
        ),
        Target(
            "appliance",
            "owns its loop and shows only weights",
            "testbed.odd:Appliance",
            tuple(Config(name, "", APPLIANCE_FEATURES) for name in ("healthy", "summed", "beta2")),
        ),
        Target(
            "fragile",
            "dies on the awkward workload",
            "testbed.odd:Fragile",
            (
                *(Config(name) for name in ("crash", "hang", "raises", "slow_compile")),
                *(
                    Config(name, replicated=True, distributed=True)
                    for name in ("rank_crash", "rank_hang")
                ),
            ),
        ),
        Target("clockwork", "its steps take a known time", "testbed.clockwork:Clockwork"),
        Target("absent", "its trainer does not import", "testbed.no_such_module:Trainer"),
        Target(
            "boastful",
            "claims what it lacks",
            "testbed.odd:Appliance",
            (Config("default", from_stack=("gradients",)),),
        ),
    ]
    return [_first_takes_the_slow(target) for target in targets]
