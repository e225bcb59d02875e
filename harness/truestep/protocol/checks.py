"""The stable ids of the comparisons that the reference makes. Bundles store them."""

RELEASED_PATHS = {
    "truestep.reference.replay:judge_gradients": "gradients",
    "truestep.reference.replay:judge_buffers": "buffers",
    "truestep.reference.replay:judge_evaluations": "evaluations",
    "truestep.reference.updates:judge_updates": "updates",
    "truestep.reference.free_run:judge_loss_curve": "loss_curve",
    "truestep.reference.free_run:judge_losses_close": "losses_close",
    "truestep.reference.dropout:judge_dropout": "dropout",
    "truestep.reference.same:judge_same": "same",
    "truestep.reference.masks:judge_masks": "masks",
    "truestep.reference.band:judge_band": "band_of_points",
    "truestep.reference.checks:judge_replicas": "replicas",
    "truestep.reference.checks:judge_saves": "saves",
    "truestep.reference.checks:judge_load": "load",
    "truestep.reference.checks:judge_handover": "handover",
    "truestep.reference.checks:judge_export": "export",
}
"""The first release named a check by its place, in its bundles and in `Device.judge`."""

CHECK_IDS = frozenset({*RELEASED_PATHS.values(), "band", "same_state", "operators"})


def check_id(name: str) -> str:
    """A `module:function` that is not one of ours is a plugin's own check, and stays as it is."""
    return RELEASED_PATHS.get(name, name)
