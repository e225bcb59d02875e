"""What a configuration can offer beyond training in fp32 with SGD and AdamW."""

FEATURES = {
    # Settings of a run: RunSpec.needs names these, and each optimizer that a plugin adds.
    "bf16": "cases in bfloat16",
    "fp16": "cases in float16",
    "lamb": "cases with LAMB",
    "muon": "cases with Muon on matrices, and AdamW on the other tensors",
    "adafactor": "cases with Adafactor",
    "given": "cases with the class that RunSpec.optimizer_class names",
    "schedule": "cases whose rate warms up and decays",
    "groups": "cases with two parameter groups",
    "clipping": "cases that clip the gradient's norm",
    "accumulation": "cases with several micro-batches, and the batch-split check",
    "token_weighting": "cases whose micro-batches weigh by their tokens",
    "device_iterations": "unobserved runs of several steps to a call",
    "static_loss_scale": "fp16 cases with a fixed loss scale",
    "dynamic_loss_scale": "fp16 cases with a moving loss scale and a forced overflow",
    "recompute": "the recompute suite",
    "serialization": "cases with the embedding split in parts",
    "dropout": "the dropout check, and resume and recompute checks of the random state",
    "momentum_masks": "the momentum-mask checks",
    "sparsity": "the weight-mask checks",
    "branching": "workloads whose forward pass depends on the data",
    "several_shapes": "for a stack that compiles, runs whose batches change in shape",
    "module_outputs": "the first wrong module of a forward pass, from hooks on the model",
    "symbolic_sizes": "operators built for any size, when the spec's variant sizes is symbolic",
    # Optional methods of the trainer.
    "gradients": "gradient and update checks under every optimizer (Trainer.gradients)",
    "optimizer_state": "checks of the optimizer's moments (Trainer.optimizer_state)",
    "evaluation": "the evaluation checks (Trainer.evaluate)",
    "export": "the from_pretrained check (Trainer.export)",
    "checkpoint_listing": "the latest-checkpoint check (Trainer.checkpoints)",
    "resharding": "the check that resumes on another number of ranks (Trainer.load)",
    "path_per_rank": "ranks may save to paths of their own (Trainer.load gets rank 0's)",
    # Guarantees: checked if claimed.
    "bit_exact": "equal runs must agree bit for bit, not only within the noise",
    "never_overwrites": "the check that two saves at one step both open",
    "atomic_saves": "a full disk or a kill in mid-save must leave the latest checkpoint whole",
    "detects_corruption": "a checkpoint with a flipped bit must be refused",
}

NOT_OFFERED = "it does not offer "


def not_offered(feature: str) -> str:
    words = "saves that never overwrite" if feature == "never_overwrites" else feature
    return NOT_OFFERED + words.replace("_", " ")


TRAINER_METHODS = {
    "gradients": "gradients",
    "optimizer_state": "optimizer_state",
    "evaluation": "evaluate",
    "export": "export",
    "checkpoint_listing": "checkpoints",
    "sparsity": "prune",
    "momentum_masks": "masks",
}
