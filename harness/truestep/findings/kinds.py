"""What can be wrong with a tensor: each kind's stable id, and the words that follow its name."""

KINDS = {
    # Against the CPU.
    "over_limit": "",
    "not_finite": "is NaN or infinite",
    "should_be_zero": "should be zero (norm {norm:.2g})",
    "should_not_move": "moved, and should not have (norm {norm:.2g})",
    "other_number": "is {found:g}, not {right:g}",
    "differs": "differs",
    "other_count": "differs: {found}, not {right}",
    "not_the_derivative": "has a backward pass that is not the derivative of its forward pass",
    "unlike_its_forward": "gets another gradient than the model's own forward pass gives",
    "unlike_uncompiled": "differs from the uncompiled one",
    "unlike_unquantised": "differs from that of the unquantised model",
    "cut_off": "goes into the loss, and gets no gradient from it",
    "other_rows": "that the model saw are not those of the step",
    "wrong_result": "{call}: {what}",
    "crashes": "{call}: it ends the process",
    "hangs": "{call}: it does not return",
    "overruns": "{call}: it writes outside its result",
    "wrong_draws": "in {dtype}, {layout}: {what}",
    # Names and shapes.
    "missing": "is missing",
    "extra": "is not in the model",
    "new": "is new",
    "wrong_shape": "has shape {found}, not {right}",
    "missing_or_misshapen": "is missing or has the wrong shape",
    # What must be equal bit for bit.
    "not_as_given": "is not what the trainer was given",
    "not_as_saved": "is not as it was saved",
    "changed": "was changed",
    "untied": "has come apart from {other}, to which it is tied",
    "not_its_master": "is not its master",
    "unlike_rank_0": "differs from rank 0",
    "not_bit_exact": "differs, on a target that claims to be bit-exact",
    "moved_on_overflow": "moved on a step that overflowed",
    "frozen_moved": "is frozen, and moved",
    "other_batch": "is step {step} on batch {batch}, not step {right_step} on batch {right_batch}",
    "other_path": "is saved to {found}, and on rank 0 to {right}",
    # Exports.
    "does_not_open": "does not open: {problem}",
    "missing_or_extra": "is missing or extra",
    "differs_in_export": "differs in the export",
    # Damaged checkpoints.
    "loads_damaged": "({file}) loads without a word, and {tensors} wrong",
    "loads_foreign": "({workload}) loads {how} without a word",
    "save_reports_success": "reports success for a broken checkpoint",
    "latest_refused": "leaves a latest checkpoint that is refused ({why})",
    "latest_half_loads": "leaves a latest checkpoint that half loads: {tensors} not as before",
    # Dropout.
    "loss_without_dropout": "is that of the model without dropout",
    "dropout_mean": "of what passes is ×{size:.3g} of the input",
    "dropout_variance": "is ×{spread:.3g} of what independent masks give at a rate of {rate:g}",
    "related_layers": "have related masks",
    "related_steps": "is related to the last step's",
    "other_masks_in_backward": "is {found:.6g}, and the masks in the gradient give {right:.6g}",
    # Masks.
    "other_mask": "has another mask",
    "mask_not_given": "has a mask that it was not given",
    "nothing_to_mask": "shows no {what}",
    "mask_leaks": "has {leaks} of {masked} masked {what} elements that are not zero",
    "mask_proves_nothing": "has no masked element, or no live {what}, so zeros prove nothing",
    "masked_unasked": "has masked momentum in a run without a mask",
    # Long runs.
    "leaves_band": "leaves the CPU's band ({outside} of {points} points are outside): "
    "{loss:.5f}, not {low:.5f} to {high:.5f}",
    "does_not_learn": "ends at {loss:.3f}, and token frequencies alone give {bar:.3f}",
    "grows": "grows by {size} with each step, and still does after {steps} steps",
    "keeps_memory": "keeps {kept} of the {size} that each step adds, in {calls}, such as one on "
    "({arguments})",
    # A watched script.
    "weights_sum": "has weights that sum to {total:.3g} over the step, not 1",
    "other_divisor": "is a sum over {count} tokens that is divided by {divisor}",
    "mean_of_means": "weighs one micro-batch's tokens ×{spread:.3g} of another's",
    "stale": "still holds the last step's gradient",
    "dropped": "lacks the gradient of {lost} of the step's {count} backward passes",
    "leaked": "also holds the gradient of a loss that has trained another optimizer",
    "unreduced": "holds only this rank's gradient",
    "stray_factor": "is ×{times:.4g} of what the backward passes gave",
    "unexplained": "is no sum of what the backward passes gave",
    "clipped_early": "is clipped {when}",
    "clips_nothing": "{how}, so it touches nothing, and leaves {unclipped} unclipped",
    "option_unread": "is {value} and is never read, while the group's {meant!r} is {in_force}",
    "new_rows_frozen": "is frozen, so its new rows {first} to {last}, which the data uses, "
    "cannot train",
    "schedule_pace": "is stepped {pace} times for each update, {how}",
    "schedule_astray": "belongs to an optimizer that never steps, and not to the {optimizer} "
    "that does",
    "schedule_overwritten": "sets rates that are replaced before the update, by {by}",
    "schedule_ends_early": "{how} after {updates:,} of at least {planned:,} updates",
    "in_no_optimizer": "gets gradients, and is in no optimizer that steps",
    "swallowed": "loses {share:.0%} of its update to the rounding of {dtype}",
    "no_gradients": "steps, and none of its weights has a gradient",
    "steps_too_soon": "steps before any backward pass, and counts that step in later updates",
    "stops_training": "{how}",
    "same_rows": "are the same on ranks {ranks}",
    "left_in_evaluation": "is trained while its module is in evaluation mode",
    "noisy_evaluation": "draws dropout masks",
    "batch_repeats": "is the same as at step {earlier}",
    "order_repeats": "is the same as in the epoch before, from step {earlier}",
    "misaligned": "has each position predict {what}, not the next one",
    "counts_padding": "counts padding: {padding:,} of its {count:,} targets",
    "never_ends": "never trains the end of a text, though {count:,} texts are trained up to theirs",
    "squashed_twice": "takes a {second} of what a {first} gave",
    "rows_crossed": "broadcasts {one} against {other}, so each row meets every other row",
    "trains_on_nothing": "trains on nothing: every gradient is zero in all {steps} steps",
    "no_targets": "has no target in any of {steps} steps, so only its other terms train",
    "other_setting": "is {found}, not {right}",
    # Saves of a script.
    "saves_initial": "holds the initial weights, not the trained ones",
    "saves_untrained": "holds a copy of the model that was never trained",
    "saves_older": "holds the weights of step {earlier}, not the present ones",
    "saves_mixed": "mixes steps: it holds older values for {keys}",
    "saves_changed": "holds {what} for {keys}",
    "saves_swapped": "holds the values of {other} as {key}",
    "saves_nothing": "holds none of the trained weights",
    "saves_placeholders": "holds empty tensors for {keys}",
    "saves_too_little": "lacks {names}, which training has changed{elsewhere}",
    "merged_wrongly": "has ×{times:.3g} of the trained adapter merged into {keys}",
    "merged_into_tied": "loads as another model: {key} has an adapter merged into it, and "
    "{other} shares that matrix",
    "tied_by_config": "may load as another model: its config ties {key} to {other}, which differs",
    "not_merged": "loads as another model: it keeps an adapter beside {keys}, and its config "
    "knows of none",
    "average_too_quick": "keeps only {decay:.3g} of itself at each update, so it averages nothing",
    "average_without_buffers": "follows the weights, and leaves {names} behind",
    "average_stuck": "is updated in {dtype}, and does not move",
    "average_in_part": "follows some of the weights, but not {names}",
    "average_stopped": "followed the weights at step {earlier}, and no longer does",
    # What a prediction sees.
    "sees_its_target": "lets a prediction see its own target: at position {position} of row {row}, "
    "it moves by {moved:.3g}% when only that token is changed",
    "sees_later": "lets a prediction see later tokens: at position {position} of row {row}, it "
    "moves by {moved:.3g}% with them",
    "sees_documents": "lets packed documents see each other: the prediction at position {position} "
    "of row {row} moves by {moved:.3g}% with the row's first document",
    "sees_padding": "lets a prediction see masked padding: in row {row}, it moves by {moved:.3g}% "
    "with it",
    "sees_rows": "lets the rows of a batch see each other: a prediction of row {row} moves by "
    "{moved:.3g}% with row 0",
    # A guarded job's counters.
    "stays_not_finite": "has been NaN or infinite in all {steps:,} steps since",
    "never_stepped": "was not stepped once in {steps:,} steps",
    # What a suite states with `assert_that`.
    "stated": "{otherwise}",
    # Features that must be shown to act.
    "never_happened": "never happened",
    "not_recomputed": "was asked for, but no block ran twice",
    "not_split": "was asked for, but the embedding was not split",
    "too_exact": "was asked for, but the gradients are as exact as fp32's",
    "never_clipped": "never bit: no gradient's norm reached {clip:g}",
    "equal_before_load": "were equal before the load, so it proves nothing",
    "no_state_shown": "is claimed by the plugin, whose trainer shows none; "
    "return it or drop the claim",
}

GRAVE = ("not_finite", "missing", "missing_or_misshapen", "missing_or_extra")
