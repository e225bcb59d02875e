"""Each planted fault, the case that must catch it, and what that case must say."""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    check: str
    spec: str
    stage: str
    says: str = ""


PLAIN, ADAM, DROPOUT = "gpt-fp32-sgd", "bert-fp32-adamw", "gpt-fp32-adamw"
RESUME = "test_resume_continues_the_same_run"
EARLIER = "test_the_earlier_of_two_checkpoints_loads"
DAMAGED = "test_damaged_files_are_refused"
# These faults are guarantees that plain PyTorch does not keep.
FALSE_CLAIMS = {"unverified": ("detects_corruption",), "not_atomic": ("atomic_saves",)}
ON_RANKS = ("drifting", "ranks_apart")

FAULTS = [
    Fault("summed", "test_gradients", PLAIN, "gradient", "×3, the number of micro-batches"),
    Fault("summed", "test_any_split_gives_the_same_update", PLAIN, "gradient"),
    Fault("dropped", "test_gradients", PLAIN, "gradient", "micro-batch 2 of 3 is left out"),
    Fault("last_only", "test_gradients", PLAIN, "gradient", "accumulation is lost"),
    Fault("one_percent", "test_gradients", ADAM, "gradient", "×1.01 in size"),
    Fault("ten_percent", "test_gradients", "gpt2-bf16", "gradient", "×1.1"),
    Fault("norm_lost", "test_gradients", PLAIN, "gradient", "blocks.1.mlp_norm.weight"),
    Fault("not_a_number", "test_gradients", PLAIN, "gradient", "is NaN or infinite"),
    Fault("no_gradients", "test_gradients", PLAIN, "gradient", "is missing"),
    Fault("renamed", "test_gradients", PLAIN, "start", "is missing"),
    Fault("reinitialised", "test_gradients", PLAIN, "start", "not what the trainer was given"),
    Fault("equal_shares", "test_gradients", "gpt2-bf16", "gradient"),
    Fault("no_autocast", "test_gradients", "gpt2-bf16", "activity", "as exact as fp32's"),
    Fault("late", "test_later_steps", "awkward", "gradient", "×0.5 in size at step 20"),
    Fault("dropout_unscaled", "test_dropout", "probe", "dropout", "is not divided by 1 - p"),
    Fault("dropout_redrawn", "test_dropout", "probe", "dropout", "backward draws another mask"),
    Fault("one_mask", "test_dropout", "probe", "dropout", "all micro-batches get one mask"),
    Fault("reseeded", "test_dropout", "probe", "dropout", "does not advance"),
    Fault("wrong_kernels", "test_operators", "awkward", "operator", "aten.silu_backward in the"),
    Fault("wrong_kernels", "test_gradients", "awkward", "gradient", "of aten.silu_backward is"),
    Fault("wrong_kernels", "test_other_operators", "probe", "operator", "aten.expm1"),
    Fault("leaky_attention", "test_objective", "gpt-fp32-sgd", "objective", "see its own target"),
    Fault("beta2", "test_updates", ADAM, "update"),
    Fault("eps", "test_updates", ADAM, "update"),
    Fault("decay", "test_updates", ADAM, "update"),
    Fault("unclipped", "test_updates", ADAM, "update"),
    Fault("untied", "test_updates", PLAIN, "update", "to which it is tied"),
    Fault("stuck_rate", "test_updates", ADAM, "update", "stays where the schedule starts"),
    Fault("stuck_rate", "test_loss_curve", ADAM, "forward"),
    Fault("stuck_scale", "test_updates", "fp16", "update", "loss scale is 4, not 2"),
    Fault("decay", "test_bert_pretraining_losses", "bert_text", "forward"),
    Fault("stale_buffers", "test_buffers", "fp32-momentum-groups-clip1000-acc3]", "buffer"),
    Fault("drifting", "test_replicas_agree", PLAIN, "replica", "on rank 1"),
    Fault("shy", "test_unobserved_run_ends_the_same", PLAIN, "update"),
    Fault("evaluates_training", "test_evaluation", "awkward", "evaluation"),
    Fault("stays_evaluating", "test_evaluation", DROPOUT, "gradient"),
    Fault("optimizer_lost", RESUME, ADAM, "load", "exp_avg"),
    Fault("optimizer_lost", "test_checkpoints_cross", "vs-no_recompute", "load"),
    Fault("schedule_lost", RESUME, ADAM, "update"),
    Fault("scale_lost", RESUME, "fp16", "load", "loss scale"),
    Fault("position_lost", RESUME, ADAM, "load", "data position is 0, not 3"),
    Fault("frozen_lost", RESUME, "awkward", "load", "frozen"),
    Fault("random_lost", "test_resume_in_a_new_process", DROPOUT, "gradient"),
    Fault("save_draws", "test_saving_disturbs_nothing", DROPOUT, "gradient"),
    Fault(
        "save_decays", "test_saving_disturbs_nothing", "awkward", "save", "head.bias was changed"
    ),
    Fault("keeps_old_state", "test_resume_into_a_trainer_that_has_trained", "awkward", "load"),
    Fault("loads_everything", "test_weights_only_load", "awkward", "update"),
    Fault("follows_latest", EARLIER, "probe", "load", "the later checkpoint of step 2"),
    Fault("overwrites", "test_two_saves_at_one_step_both_open", "awkward", "save"),
    Fault("text_order", "test_latest_is_chosen_by_number", "awkward", "load"),
    Fault("loads_nothing", "test_checkpoint_before_the_first_step", ADAM, "load"),
    Fault("stale_export", "test_export_opens_with_from_pretrained", ADAM, "save"),
    Fault("frozen_lost", "test_continue_on_the_cpu", "awkward", "load", "frozen"),
    Fault("one_percent", "test_continue_from_the_cpu", "awkward", "gradient"),
    Fault("forgiving", DAMAGED, DROPOUT, "load", "missing file (state.pt) loads without a word"),
    Fault("random_skipped", DAMAGED, DROPOUT, "load", "and the random state is wrong"),
    Fault("ranks_apart", EARLIER, "probe", "save", "on rank 1 is saved to checkpoints/step_1.1"),
    Fault("unverified", DAMAGED, DROPOUT, "load", "flipped bit (state.pt) loads without a word"),
    Fault("not_strict", "test_another_models_checkpoint_is_refused", DROPOUT, "load", "(probe)"),
    Fault("not_atomic", "test_a_save_that_is_cut_short", DROPOUT, "save", "full disk leaves a"),
    Fault("recompute_off", "test_on_equals_off", ADAM, "activity", "no block ran twice"),
    Fault("new_dropout", "test_on_equals_off", DROPOUT, "gradient"),
    Fault("new_dropout", "test_backward_under_dropout", DROPOUT, "gradient"),
    Fault("masked_once", "test_masks_hold", "sparse", "mask", "are not zero"),
    Fault("save_fills_masks", "test_a_save_leaves_masks_unchanged", "sparse", "save"),
    Fault("mask_lost", "test_the_checkpoints_weight_mask_is_restored", "sparse", "mask"),
    Fault("saved_mask_wins", "test_the_new_runs_momentum_mask_wins", "momentum_mask", "mask"),
    Fault("saved_mask_wins", "test_no_momentum_mask_comes_from_a_checkpoint", "lamb", "mask"),
]

# These checks have no case at the quick level, and are shown to fail in test_upgrades.py,
# test_convergence_suite.py and test_own_models.py.
SHOWN_ELSEWHERE = {
    "test_memory_is_steady",
    "test_every_operator",
    "test_compiled_operators",
    "test_operators_of_any_size",
    "test_loss_gradients_and_update",
    "test_resume",
    "test_learns_as_the_cpu_does",
    "test_resume_on_another_number_of_ranks",
    "test_save_for_another_release",
    "test_resume_from_another_release",
    "test_random_operators",  # these two in test_chance.py
    "test_soak",
}

MOMENTUM, LAMB = "awkward", "fp16-lamb"
NEAR_MISSES = [
    Fault("uncorrected", "test_updates", ADAM, "update", "no bias correction"),
    Fault("eps_inside", "test_updates", ADAM, "update", "under the square root"),
    Fault("late_decay", "test_updates", ADAM, "update", "after the update"),
    Fault("coupled", "test_updates", ADAM, "update", "as in Adam and not AdamW"),
    Fault("amsgrad", "test_updates", ADAM, "update", "AMSGrad"),
    Fault("clip_each", "test_updates", ADAM, "update", "by its own norm"),
    Fault("clip_values", "test_updates", ADAM, "update", "each element is clipped"),
    Fault("group_starts_early", "test_updates", ADAM, "update", "starts at a rate of 0"),
    Fault("curve_ignored", "test_updates", ADAM, "update", "never reaches the optimizer"),
    Fault("nesterov", "test_updates", MOMENTUM, "update", "Nesterov"),
    Fault("averaged", "test_updates", MOMENTUM, "update", "an average of the gradients"),
    Fault("no_trust", "test_updates", LAMB, "update", "no trust ratio"),
    Fault("clip_scaled", "test_updates", LAMB, "optimizer", "before it is unscaled"),
    Fault("counts_overflow", "test_updates", LAMB, "update", "counts the step that overflowed"),
    Fault("no_masters", "test_updates", "probe", "update", "rounded to bf16 at each step"),
    Fault("stale", "test_gradients", PLAIN, "gradient", "the last step's gradient again"),
    Fault("uncleared", "test_gradients", PLAIN, "gradient", "×0.01 of the last step's"),
    Fault("tail", "test_gradients", PLAIN, "gradient", "but for its last element"),
    Fault("element", "test_gradients", PLAIN, "gradient", "in tokens.weight, [2, 5]"),
    Fault("misreported", "test_gradients", PLAIN, "forward", "the reported loss alone"),
    Fault("count_lost", RESUME, "probe", "load", "its count of steps did not"),
    Fault("narrow_moments", RESUME, "probe", "load", "passed through bf16"),
]

IPU_FAULTS = [
    Fault("summed", "test_updates", PLAIN, "update", "×5, the number of micro-batches"),
    Fault("stuck_rate", "test_updates", ADAM, "update"),
    Fault("recompute_off", "test_on_equals_off", ADAM, "activity", "no block ran twice"),
    Fault("serialization_off", "test_gradients", ADAM, "activity", "was not split"),
    Fault("random_lost", RESUME, DROPOUT, "gradient"),
    Fault("never_uploaded", "test_masks_hold", "sparse", "mask"),
]
