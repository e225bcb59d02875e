"""The stable ids of the comparisons that the reference makes. Bundles store them."""

CHECK_IDS = frozenset(
    {
        *("gradients", "buffers", "evaluations", "operators", "updates", "dropout", "masks"),
        *("loss_curve", "losses_close", "band", "band_of_points", "same", "replicas"),
        *("saves", "load", "same_state", "handover", "export", "draws", "built_operators"),
    }
)
