"""The likely causes: each one's stable id, and its words. Programs use the id alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Mapping

CAUSES = {
    # Loss and gradients.
    "padding_ignored": "the padding mask is ignored",
    "whole_batch_at_once": "the forward pass sees all of a step's rows at once",
    "loss_alone": "the gradients match, so it is the reported loss alone that is wrong",
    "last_gradient_again": "it is the last step's gradient again",
    "gradient_zero": "the gradient is zero, so it is lost",
    "not_clipped": "the gradient is not clipped",
    "accumulation_lost": "it equals the last micro-batch's gradient alone, so accumulation is lost",
    "not_reduced": "it holds only some replicas' rows, so it is not reduced over them",
    "micro_batch_weights": "every micro-batch is there, with the wrong weights",
    "evaluated_in_training_mode": "it is the loss of the model in training mode",
    "same_rows_in_micro_batches": "every micro-batch gets the first micro-batch's rows",
    "same_rows_on_replicas": "every replica gets the first replica's rows",
    "weighed_equally": "micro-batches weigh the same",
    "weighed_by_tokens": "micro-batches weigh by their tokens",
    "gradient_not_cleared": "×{share:.2g} of the last step's gradient is still in it, so it is "
    "not cleared",
    "tail_lost": "each is right but for its last {last}, so a kernel loses a tensor's tail",
    "single_elements": "only single elements differ: in {tensor}, {indices}",
    "other_threshold": "it is clipped to a norm of {size:.3g}, and the threshold is {clip:g}",
    "unscaled_by_new_scale": "it is ×{change:g} as the loss scale changes, so it is unscaled by "
    "the new scale",
    "too_large": "it has the right direction, and is ×{factor:.4g} in size{when}",
    "too_small": "it has the right direction, and is ×{factor:.4g} in size{when}",
    "not_divided_by_loss_scale": "it is ×{count:g}, the loss scale, so a division by that is "
    "missing",
    "divided_twice_by_loss_scale": "it is ×1/{count:g}, so it is divided by the loss scale once "
    "too often",
    "not_divided_by_all_micro_batches": "it is ×{count:g}, the number of micro-batches on all "
    "replicas, so a division by that is missing",
    "divided_twice_by_all_micro_batches": "it is ×1/{count:g}, so it is divided by the number of"
    " micro-batches on all replicas once too often",
    "not_divided_by_replicas": "it is ×{count:g}, the number of replicas, so a division by that "
    "is missing",
    "divided_twice_by_replicas": "it is ×1/{count:g}, so it is divided by the number of replicas"
    " once too often",
    "not_divided_by_micro_batches": "it is ×{count:g}, the number of micro-batches, so a "
    "division by that is missing",
    "divided_twice_by_micro_batches": "it is ×1/{count:g}, so it is divided by the number of "
    "micro-batches once too often",
    "micro_batch_left_out": "micro-batch {lost} of {count} is left out",
    "tie_loses_a_use": "the gradient of the tied {tensor} lacks just what comes from its use as "
    "{use}",
    "tensors_mixed": "the gradients of two tensors are mixed: that of {tensor} holds that of "
    "{other}, as when ranks reduce them in different orders",
    "padding_row_trained": "the padding row of {tensor} gets a gradient",
    "gradient_lost": "the gradient of {owner} is lost",
    "backward_after_layer": "the gradients first part between {after}, where they are right, and "
    "{layer}, where they are wrong{between}",
    "one_module": "every gradient is right but that of {owner}",
    "narrow_bias_sums": "only biases differ, and their layers' weights are right, as when a "
    "bias's gradient is added up in {narrow}",
    "forward_in_module": "the forward pass goes wrong in {module}, or in what feeds it",
    "forward_after_modules": "every module's output is right, so the forward pass goes wrong "
    "after the last of them, {module}",
    "fused_wrongly": "the step is right once the output of {module} is kept, so the fault is in "
    "a fusion across that output, or in the reuse of its memory",
    "recompiled": "the step is right where its shape is the first to be built, and wrong after "
    "other shapes: the recompile goes wrong, or the symbolic sizes that it brings",
    "tanh_gelu": "GELU takes its tanh form in {where}, where the model asks for the exact one; a "
    "stack that means to, in both passes, declares Numerics(tanh_gelu=True)",
    "exact_gelu": "GELU takes its exact form in {where}, where the tanh form is asked for",
    "output_narrowed": "the output of {module} has passed through {narrow}",
    "own_backward": "the model's autograd.Function {function} is wrong; if it differs on purpose, "
    "as a straight-through estimator does, name it under `tensors` in a known-failures file",
    "own_backward_not_run": "the stack does not run the backward pass of the model's "
    "autograd.Function {function}, and differentiates its forward pass",
    "fused_attention_differs": "the model's fused attention differs from eager attention, on the "
    "CPU too",
    "grouped_experts_differ": "the model's grouped experts differ from eager ones, on the CPU too",
    "recompute_differs": "the model's own recompute differs from its forward pass",
    "saved_tensor_changed": "a tensor that was saved for the backward pass has changed by {off}, "
    "through `.data` or outside torch, where autograd does not notice",
    "saved_tensor_hook": "a hook for saved tensors gives back one that is off by {off}",
    "handed_to_another": "a gradient is handed to another tensor than the one that it was taken "
    "for: the second forward pass differs from the first by {off}",
    "torchs_backward": "the device's kernel or formula for the gradient of {operator} is wrong",
    "replicated_differs": "a tensor that is marked as replicated differs between the ranks, as "
    "when a tensor-parallel group is given other rows or other weights",
    "detached": "a `detach`, `.data` or `no_grad` lies between it and the loss",
    "compiled_wrongly": "{graph} gives other {way} than its uncompiled form{when}",
    "recompute_loses_gradients": "the model's own reentrant recompute loses gradients, since no "
    "input of the block needs one",
    "other_rows": "the trainer feeds the model other rows than it was given",
    "wrong_kernel": "the kernel of {operator} is wrong{evidence}",
    "narrow_accumulator": "the accumulator of {operator} is too narrow: it loses small terms of "
    "a long sum, which should be added in float32",
    "reads_too_much": "the kernel of {operator} reads what it must not: {what}",
    "wrong_quantisation": "{operator} is wrong{evidence}",
    "wrong_generator": "all {count} random operators fail in this way, so it is the device's "
    "generator that is wrong",
    "intermittent": "the failure does not repeat, as with a race or faulty hardware{lead}",
    "wrong_build": "the compiler builds {operator} wrongly{evidence}",
    "other_setting": "the numbers fit {operator} with {setting}, so the compiler drops or changes "
    "that argument",
    "undeclared_tf32": "the numbers fit products in TF32{where}, which the target does not "
    "declare; turn TF32 off, or declare it with Numerics(tf32=True)",
    "kernel_leaks": "the kernel of {operator} does not free what it allocates",
    "step_leaks": "no operator keeps it by itself, so the stack holds on to something of each step",
    # Dropout.
    "dropout_off": "dropout is off",
    "dropout_unscaled": "what dropout keeps is not divided by 1 - p",
    "same_random_numbers": "they draw the same random numbers",
    "random_state_stuck": "the random state does not advance from step to step",
    "backward_draws_again": "backward draws another mask, or the loss is misreported",
    "one_mask_for_all": "all {sharers} get one mask",
    # Updates.
    "loss_scale_stuck": "the loss scale stands still where it should change",
    "tie_broken": "the tie is broken, and each copy is updated by itself",
    "unused_updated": "a tensor without a gradient is updated as if it had one of zeros",
    "optimizer_came_along": "a load of weights alone brought the optimizer's state along",
    "clipped_unasked": "the gradient is clipped to a norm of 1, which was not asked for",
    "no_weight_decay": "there is no weight decay",
    "one_group": "every group has the first group's rate and decay",
    "warmup_too_long": "the warm-up is one step too long",
    "warmup_too_short": "the warm-up is one step too short",
    "rate_stays_at_start": "the rate stays where the schedule starts",
    "schedule_ignored": "the schedule never reaches the optimizer",
    "schedule_ahead": "the schedule is a step ahead",
    "adam_ahead": "Adam is a step ahead, as after a hidden step",
    "eps_on_other_side": "eps is added on the other side of the bias correction",
    "schedule_counts_overflow": "the schedule counts the step that overflowed",
    "clipped_while_scaled": "the gradient is clipped before it is unscaled",
    "no_trust_ratio": "there is no trust ratio, so it is AdamW",
    "zero_rate_misses_group": "the schedule starts at a rate of 0, which does not reach these "
    "tensors' group",
    "nothing_moves": "nothing moves",
    "not_in_optimizer": "{tensor} does not move, so it is not in the optimizer",
    "masters_rounded": "the fp32 weights are rounded to {narrow} at each step",
    "schedule_reset": "the optimizer's schedule went back to the initial value at the resume",
    "state_reset": "the optimizer's state went back to the initial value at the resume",
    "state_and_schedule_reset": "the optimizer's state and schedule went back to the initial "
    "value at the resume",
    "other_rate": "the updates fit {found} for the rate, not {right:g}",
    "other_weight_decay": "the updates fit {found} for the weight decay, not {right:g}",
    "other_momentum": "the updates fit {found} for the momentum, not {right:g}",
    "other_beta1": "the updates fit {found} for the beta1, not {right:g}",
    "other_beta2": "the updates fit {found} for the beta2, not {right:g}",
    "other_eps": "the updates fit {found} for the eps, not {right:g}",
    "other_clip": "the updates fit {found} for the clipping threshold, not {right:g}",
    "eps_under_root": "eps is added under the square root",
    "amsgrad": "it is AMSGrad, which keeps the largest second moment",
    "coupled_decay": "the decay is added to the gradient, as in Adam and not AdamW",
    "late_decay": "the decay is applied after the update",
    "nesterov": "the momentum is Nesterov's",
    "averaged_momentum": "the momentum is an average of the gradients, and not their sum",
    "clipped_apart": "each tensor is clipped by its own norm",
    "clipped_by_value": "each element is clipped, and not the norm",
    "no_bias_correction": "the moments have no bias correction",
    "lamb_uncorrected": "the moments have no bias correction; if that is meant, declare "
    "lamb_bias_correction=False",
    "rank_rate": "rank {rank} makes ×{factor:.3g} of rank 0's update, so its rate differs",
    # Weights, buffers and checkpoints.
    "strides_ignored": "they hold the right values in another order, so strides are ignored",
    "decayed_by_hidden_step": "they have decayed, as after a hidden step on zero gradients",
    "step_off_by_one": "the step is off by one",
    "step_count_lost": "the optimizer's moments came back, and its count of steps did not",
    "optimizer_not_loaded": "the weights came back, and the optimizer's state did not",
    "masters_not_loaded": "the weights came back, and their fp32 masters did not",
    "save_takes_a_step": "the save takes a hidden step on zero gradients",
    "stale_export": "the export is stale: it holds the initial weights",
    "buffers_never_updated": "the buffers are never updated",
    "buffers_updated_twice": "the buffers are updated twice for each batch",
    "through_bf16": "they have passed through bf16",
    "through_fp16": "they have passed through fp16",
    "weights_reset": "{owner} is back at its initial value",
    "optimizer_reset": "the optimizer's state is back at its initial value",
    "counters_reset": "the {counters} went back to the initial value",
    "stale_checkpoint": "the checkpoint is stale: it holds the earlier state of step {step}",
    "later_checkpoint": "the later checkpoint of step {step} was loaded in its place",
    "same_name": "a checkpoint's name depends on the step alone",
    "ranks_name_apart": "each rank names the checkpoint by itself, and a load gets rank 0's path; "
    "if a path for each rank is meant, claim 'path_per_rank'",
    "ordered_as_text": "the names are sorted as text",
    "load_skips": "the load goes on without what it cannot read",
    "random_state_skipped": "the load goes on without the random state that it cannot read",
    "contents_unverified": "nothing verifies the contents",
    "names_unchecked": "the load does not check the tensors' names",
    "save_hides_error": "the save hides its error",
    # Two runs of one target, long runs and masks.
    "save_draws": "it begins right after the save, which so consumes random numbers",
    "after_save": "it begins right after the save",
    "evaluation_disturbs": "it begins right after an evaluation, which so disturbs the training",
    "random_state_lost": "the weights came back, so the random state did not",
    "recompute_draws_again": "{sign}, so recompute draws a new dropout mask",
    "only_unobserved": "only the unobserved run differs: a race, or a copy that reading sets off",
    "saved_mask_wins": "the checkpoint's mask has replaced the run's own",
    "mask_not_restored": "the run keeps its own mask, and the checkpoint's is not restored",
    "mask_late": "the mask takes effect one step late",
    "no_mask": "no mask is in force",
    "mask_bypassed": "the mask is there, and updates pass it by",
    "evaluation_alone": "training stays in its band, so evaluation itself differs",
    "lost_at_resume": "the resume after step {step} lost something; see the checkpoint suite",
    "see_loss_match": "the loss_match suite names the tensor or the setting, if a few steps show"
    " it",
    "does_not_learn": "the model does not learn: its {curve} loss ends at {loss:.3f}, and token "
    "frequencies alone give {bar:.3f}",
    # A watched script.
    "divided_by_labels": "the divisor counts the labels before they are shifted",
    "divided_by_padded_length": "the divisor counts the padding too",
    "mean_of_means": "each micro-batch is a mean over its own tokens; to weigh every token the "
    "same, sum them and divide by the step's count",
    "passes_gradient_through": "{function} passes its gradient through, or scales or reverses "
    "it; that is right only if it is meant",
    "passes_weighed": "the backward passes of each rank in turn go in with the weights {weights}",
    "never_cleared": "nothing clears the gradients between steps, as zero_grad would",
    "cleared_too_soon": "the gradients are cleared before the optimizer has them",
    "cleared_too_late": "the gradients are not cleared between the two optimizers' turns",
    "wrapper_bypassed": "the ranks' gradients are not averaged: the model is called round its "
    "wrapper, or the last backward pass runs under no_sync",
    "stepped_inside_no_sync": (
        "the optimizer steps inside no_sync, which is right only if the script averages the "
        "weights later, as local SGD does"
    ),
    "log_softmax_left_out": "the backward pass of log_softmax hands on its gradient unchanged",
    "never_reduced": "the ranks start alike and see other rows, and nothing averages their "
    "gradients",
    "multiplied_by_hand": "the script multiplies the gradients of a loss that is already a mean",
    "clipped_while_incomplete": "the gradient is clipped before all of it is there",
    "generator_spent": "the weights come from a generator, such as parameters() or a filter, "
    "that is already used up; make it a list",
    "embedding_not_trained": "tokens were added, and the embedding is not among what is trained, "
    "as with an adapter",
    "optimizer_rebuilt": "the optimizer was built again after its schedule",
    "schedule_too_short": "the schedule's length is in epochs or is that of another run, and it "
    "is stepped more often",
    "schedule_for_each_rank": "it is stepped once for each rank, so its length must be "
    "multiplied by their number",
    "needs_masters": "16-bit weights are too coarse for this rate; keep them in float32, and "
    "use autocast",
    "optimizer_holds_others": "the optimizer holds other tensors than the model uses, as when it "
    "is built before the model is copied, wrapped or changed",
    "train_not_called": "nothing calls train(), after an evaluation or after loading the model",
    "eval_not_called": "nothing calls eval() before the model is evaluated",
    "data_not_split": "the data is not split over the ranks, as a DistributedSampler would",
    "nothing_restored": "the second command starts from scratch",
    "weights_not_loaded": "the load leaves these at their initial values",
    "schedule_not_loaded": "the scheduler's state did not come back",
    "resumed_ahead": "the schedule is {steps} ahead, as when a load steps it once more",
    "resumed_behind": "the schedule is {steps} behind, as when it is saved before it steps",
    "other_schedule": "the scheduler's count came back, but not its curve or the optimizer's rate",
    "scaler_not_loaded": "the scaler's state did not come back",
    "something_else_lost": "weights, optimizer and rows came back, so the script has lost some "
    "other state, such as a count of steps",
    "data_starts_again": "the data starts again from its first batch",
    "rows_repeated": "the data takes up {rows} too early, so rows are repeated",
    "rows_lost": "the data takes up {rows} too late, so rows are lost",
    "rows_reshuffled": "the rest of the epoch has another order, so rows are repeated and "
    "lost{count}",
    "other_shuffle": "the epoch is shuffled in another way, which loses no row",
    "shuffle_not_renewed": "each epoch is shuffled with one seed, as when a sampler's set_epoch "
    "is never called",
    # Saves of a script.
    "other_copy_saved": "the save is given another model than the optimizer trains, or a copy "
    "that was made too early",
    "keys_filtered": "a filter on the names drops too much",
    "shards_not_gathered": "the weights are sharded, and are not gathered before the save",
    "untie_first": "the two are one matrix in the base model, and were trained apart; untie "
    "them first, in the config too",
    "merge_first": "the model inside the adapter's wrapper is saved without a merge",
    "decay_swapped": "the decay and one minus the decay have changed places",
    "parameters_alone": "the update goes over parameters(), and nothing copies the buffers",
    "blend_rounds_away": "each update is smaller than the type's spacing; keep the average in "
    "float32",
    # What a prediction sees.
    "not_shifted": "the targets are the inputs themselves, and neither the data nor the model "
    "shifts them",
    "open_to_later": "a causal mask is missing, ignored or off by one, or a convolution, a "
    "recurrence or a norm runs over later positions",
    "open_to_documents": "the documents' bounds do not reach this module, as when an attention "
    "mask of all ones takes their place, or a state is carried across them",
    "open_to_padding": "the mask does not reach this module, as in a convolution or a mean over "
    "all positions",
    "open_to_rows": "rows and positions are swapped, as by a wrong batch_first, or by a view where "
    "a transpose belongs",
    # Targets.
    "shifted_twice": "the labels are shifted twice, as by both the data and the model",
    "shifted_backwards": "the labels are shifted the wrong way",
    "padding_kept": "the labels of the padding are not set to the index that the loss ignores",
    "end_ignored": "the end token is masked out of the labels, as happens when it also pads",
    "takes_logits": "the model gives probabilities, and the loss expects logits",
    "axis_of_one": "one of the two has an axis of length 1 too many or too few",
    "labels_ignored": "every label is ignored, as when the answers are cut off or are not found",
    "no_backward": "nothing calls backward() before the optimizer steps",
    "weights_zero": "every weight of the loss is zero, as with equal rewards or an empty mask",
    # A guarded job.
    "trained_set_changes": "the script changes which weights it trains",
    "does_not_repeat": "it does not repeat: the same call on the same inputs was right the other "
    "time, so {device} computes unreliably, or its kernel has a race",
    # Slips in a plugin.
    "setting_ignored": "the setting is ignored",
    "gradients_not_shown": "the plugin claims 'gradients' and shows none; keep them before they "
    "are cleared",
    "renamed": "the plugin renames tensors; give each by its name in the plain model: {example}",
    "weights_aliased": "every step shows the same weights: if the plugin keeps state_dict() for "
    "later, that aliases live memory, so clone each tensor",
    "gradients_aliased": "every gradient is zero: if the plugin keeps .grad, that aliases live "
    "memory, so clone it before the stack clears it",
}


@dataclass(frozen=True)
class Cause:
    id: str
    text: str


def cause(name: str, /, **values: object) -> Cause:
    """One of `CAUSES`, with `values` in its words."""
    return Cause(name, CAUSES[name].format(**values))


def cause_of_factor(
    factor: float, counts: Mapping[str, float], within: float = 0.02
) -> Cause | None:
    """The cause if the factor is one of these numbers, each of which should divide exactly once."""
    ids = {
        "loss_scale": ("not_divided_by_loss_scale", "divided_twice_by_loss_scale"),
        "replicas": ("not_divided_by_replicas", "divided_twice_by_replicas"),
        "micro_batches": ("not_divided_by_micro_batches", "divided_twice_by_micro_batches"),
        "all_micro_batches": (
            "not_divided_by_all_micro_batches",
            "divided_twice_by_all_micro_batches",
        ),
    }
    for what, number in counts.items():
        for name, right in zip(ids[what], (number, 1 / (number or 1))):
            if number not in (0, 1) and math.isclose(factor, right, rel_tol=within):
                return cause(name, count=number)
    return None


def resized(factor: float, step: int | None = None) -> Cause:
    when = f" at step {step}" if step else ""
    return cause("too_large" if abs(factor) > 1 else "too_small", factor=factor, when=when)
