from truestep import Config, Target, hookimpl

_DROPOUT = ("dropout", "accumulation", "schedule", "recompute")


@hookimpl
def truestep_targets():
    ranks = {"replicated": True, "distributed": True}
    return [
        Target(
            "streams",
            "draws dropout from a stream of its own",
            "testbed.streams:OwnStream",
            tuple(Config(name, "", _DROPOUT) for name in ("strict", "lax", "unseeded")),
        ),
        Target(
            "accelerated",
            "saves with accelerate",
            "testbed.streams:Accelerated",
            (Config("default", "", _DROPOUT),),
        ),
        Target(
            "paths",
            "each rank gives a path of its own",
            "testbed.streams:OwnPaths",
            (
                Config("numbered", "", ("accumulation",), **ranks),
                Config("claimed", "", ("accumulation", "path_per_rank"), **ranks),
            ),
        ),
    ]
