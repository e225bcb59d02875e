"""The faults, written from public reports. Neither the suites nor the reference import this."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Mapping

from truestep.optimizers import ADAMW
from truestep.spec import RunSpec


@dataclass(frozen=True)
class Fault:
    kind: str
    name: str
    what: str
    lever: str
    """The class that plants the fault, as `module:Class` under `truestep.frontends.selftest`."""
    setting: Any = None
    causes: str = ""
    """The ids of the likely causes that are right, with spaces between them."""
    needs: tuple[str, ...] = ()
    """Features without which the fault has no place.

    It may also need "replicas", "ranks", "one_path", "compiler" and "dispatcher", which a target
    that compiles does not go through.
    """
    when: Callable[[RunSpec], object] = lambda spec: True
    """Which runs the fault changes. Cases without one are not worth running."""
    suspects: tuple[str, ...] = field(default=("test_gradients",))
    """The checks to run first."""
    operators: str = ""
    """The starts of the operator names, of which a right cause for a wrong kernel gives one."""


def _adam(spec: RunSpec) -> bool:
    return "betas" in spec.algorithm.uses


def _accumulates(spec: RunSpec) -> bool:
    return spec.accumulation > 1


def _feels_the_split(spec: RunSpec) -> bool:
    """Whether a run's gradient depends on how its rows are split. The plain GPT's does not."""
    plain = ("gpt", "gpt_log_softmax", "gpt_mini", "gpt_text")
    return _accumulates(spec) and spec.workload not in plain


def _replicated(spec: RunSpec) -> bool:
    return spec.replicas > 1


def _clips(spec: RunSpec) -> bool:
    return spec.clip is not None


def _scheduled(spec: RunSpec) -> bool:
    return spec.schedule != "constant"


def _dynamic(spec: RunSpec) -> bool:
    return spec.loss_scaling == "dynamic"


def _sparse(spec: RunSpec) -> bool:
    return spec.sparsity is not None


def _drops(spec: RunSpec) -> bool:
    return spec.dropout > 0


def _on(*workloads: str) -> Callable[[RunSpec], bool]:
    return lambda spec: spec.workload in workloads


def _kernel(name: str, what: str, operators: str, *needs: str) -> Fault:
    lever, suspects = "kernels:WrongKernel", ("test_operators", "test_other_operators")
    return Fault(
        "kernel",
        name,
        what,
        lever,
        name,
        "wrong_kernel",
        ("dispatcher", *needs),
        suspects=suspects,
        operators=operators,
    )


def _rarely_reached(name: str, what: str, operator: str, cause: str = "wrong_kernel") -> Fault:
    return replace(_kernel(name, what, operator), causes=cause, suspects=("test_every_operator",))


def _draws(name: str, what: str, operator: str) -> Fault:
    fault = _kernel(name, what, operator)
    return replace(
        fault, kind="chance", lever="chance:ChancyKernel", suspects=("test_random_operators",)
    )


def _lowering(name: str, what: str, operators: str, *needs: str) -> Fault:
    check = "test_operators_of_any_size" if needs else "test_compiled_operators"
    lever, needs = "builds:WrongLowering", ("compiler", *needs)
    return Fault(
        "compiler", name, what, lever, name, "wrong_build", needs, _on("probe"), (check,), operators
    )


_GAIN, _ROWS, _SPEC, _MODEL = "steps:Gain", "steps:RowsChanged", "steps:Misread", "models:Altered"
_UPDATES = ("test_updates", "test_loss_curve", "test_bert_pretraining_losses")
_RESUME = (
    *("test_resume_continues_the_same_run", "test_resume_into_a_trainer_that_has_trained"),
    *("test_checkpoints_cross", "test_resume_in_a_new_process"),
)
_SAVES = ("test_saving_disturbs_nothing", "test_a_save_leaves_masks_unchanged")
_MEMORY = ("test_memory_is_steady",)
_SPLIT = ("test_gradients", "test_any_split_gives_the_same_update")
_TIED, _PADDED, _AWKWARD = _on("gpt", "gpt2", "bert"), _on("bert", "gpt2"), _on("awkward")

# fmt: off
FAULTS = (
    Fault("gradient scale", "summed", "micro-batches are summed, not averaged",
          _GAIN, "summed", "not_divided_by_micro_batches", ("accumulation",), _accumulates, _SPLIT),
    Fault("gradient scale", "averaged_twice", "the loss is divided by the accumulation twice",
          _GAIN, "averaged_twice", "divided_twice_by_micro_batches",
          ("accumulation",), _accumulates),
    Fault("gradient scale", "summed_over_replicas", "replicas are summed, not averaged",
          _GAIN, "summed_over_replicas", "not_divided_by_replicas", ("replicas",), _replicated),
    Fault("gradient scale", "unscaled_twice", "gradients are divided by the loss scale twice",
          _GAIN, "unscaled_twice", "divided_twice_by_loss_scale", ("static_loss_scale",),
          lambda spec: spec.loss_scaling != "none"),
    Fault("gradient scale", "one_percent", "every gradient is 1% too large",
          _GAIN, "one_percent", "too_large"),
    Fault("gradient scale", "late_halving", "gradients are halved on the third step alone",
          _GAIN, "late_halving", "too_small"),
    Fault("gradient scale", "tenth_step", "gradients are halved on every tenth step",
          _GAIN, "tenth_step", "too_small", suspects=("test_later_steps",)),
    Fault("gradient scale", "one_block", "the gradient is halved where it leaves the last block",
          _MODEL, "halve_block_gradient", "backward_after_layer"),
    Fault("lost gradient", "last_only", "each micro-batch overwrites the earlier ones",
          _GAIN, "last_only", "accumulation_lost", ("accumulation",), _accumulates),
    Fault("lost gradient", "first_lost", "the first micro-batch is cleared before it is used",
          _GAIN, "first_lost", "micro_batch_left_out", ("accumulation",), _accumulates),
    Fault("lost gradient", "not_reduced", "only the first replica's gradient is used",
          _GAIN, "not_reduced", "not_reduced", ("replicas",), _replicated),
    Fault("lost gradient", "reused_layer", "a layer that is used twice gets one use's gradient",
          _MODEL, "forget_first_use", "backward_after_layer one_module", when=_AWKWARD),
    Fault("lost gradient", "all_zero", "gradients that are read back are all zero",
          "steps:ZeroGradients", None, "gradients_aliased gradient_zero", ("gradients",)),
    Fault("lost gradient", "race", "gradients are off by 5% unless they are read at each step",
          _GAIN, "race", "only_unobserved", suspects=("test_unobserved_run_ends_the_same",)),
    Fault("data", "same_rows", "every micro-batch gets the first one's rows",
          _ROWS, "same_rows", "same_rows_in_micro_batches", ("accumulation",), _accumulates),
    Fault("data", "same_shard", "every replica gets the first one's rows",
          _ROWS, "same_shard", "same_rows_on_replicas", ("replicas",), _replicated),
    Fault("data", "whole_batch", "forward sees all of a step's rows at once",
          _SPEC, "whole_batch", "whole_batch_at_once", ("accumulation",), _feels_the_split),
    Fault("data", "padding_attended", "the padding mask is lost",
          _ROWS, "padding_attended", "padding_ignored", when=_PADDED),
    Fault("token weighting", "equal_shares", "uneven micro-batches weigh the same",
          _SPEC, {"weighting": "equal"}, "weighed_equally", ("token_weighting",),
          lambda spec: spec.weighting == "tokens"),
    Fault("clipping", "unclipped", "the threshold is ignored",
          _SPEC, {"clip": None}, "not_clipped",
          ("clipping",), _clips, ("test_gradients", *_UPDATES)),
    Fault("clipping", "shard_norm", "the norm is that of half the gradients",
          _SPEC, "shard_norm", "other_threshold other_clip",
          ("clipping",), _clips, ("test_gradients", *_UPDATES)),
    Fault("clipping", "clips_unasked", "a default threshold clips a run that has none",
          _SPEC, "clips_unasked", "clipped_unasked", ("clipping",),
          lambda spec: spec.clip is None and spec.algorithm == ADAMW,
          ("test_gradients", *_UPDATES)),
    Fault("replicas drift", "rank_rate", "the last rank has another rate",
          _SPEC, "rank_rate", "rank_rate other_rate", ("ranks", "replicas"), _replicated,
          ("test_replicas_agree", "test_updates")),
    Fault("ties", "untied", "a move to the device unties the head from the embedding",
          _MODEL, "untie", "tie_broken tie_loses_a_use",
          when=_TIED, suspects=("test_updates", "test_gradients")),
    Fault("ties", "head_share_lost", "a tied weight gets only the embedding's gradient",
          _MODEL, "detach_head", "tie_loses_a_use", when=_TIED),
    Fault("recompute", "recompute_ignored", "the flag is read by nothing",
          _SPEC, {"recompute": False}, "setting_ignored",
          ("recompute",), lambda spec: spec.recompute,
          ("test_on_equals_off",)),
    Fault("recompute", "new_dropout", "recompute draws a new dropout mask",
          _MODEL, "redraw_dropout", "recompute_draws_again", ("recompute", "dropout"),
          lambda spec: spec.recompute and spec.dropout, ("test_on_equals_off",)),
    Fault("recompute", "statistics_twice", "BatchNorm updates its statistics twice",
          _MODEL, "normalise_twice", "buffers_updated_twice",
          when=_AWKWARD, suspects=("test_buffers",)),
    Fault("recompute", "block_detached", "a recomputed block's weights get no gradient",
          _MODEL, "detach_first_block", "gradient_lost"),
    Fault("dropout", "dropout_off", "dropout is compiled away",
          _MODEL, "drop_nothing", "dropout_off", ("dropout",), _drops, ("test_dropout",)),
    Fault("serialization", "serialization_ignored", "the flag is read by nothing",
          _SPEC, {"serialization": 1}, "setting_ignored", ("serialization",),
          lambda spec: spec.serialization > 1),
    Fault("serialization", "padding_row", "the embedding's padding row gets a gradient",
          _MODEL, "forget_padding_row", "padding_row_trained", when=_AWKWARD),
    Fault("optimizer", "default_beta1", "Adam keeps its default beta1",
          _SPEC, "default_beta1", "other_beta1", when=_adam, suspects=_UPDATES),
    Fault("optimizer", "default_beta2", "Adam keeps its default beta2",
          _SPEC, "default_beta2", "other_beta2", when=_adam, suspects=_UPDATES),
    Fault("optimizer", "default_eps", "Adam keeps its default eps",
          _SPEC, {"eps": 1e-8}, "other_eps", when=_adam, suspects=_UPDATES),
    Fault("optimizer", "no_decay", "weight decay is dropped",
          _SPEC, {"weight_decay": 0.0}, "no_weight_decay", when=_adam, suspects=_UPDATES),
    Fault("optimizer", "default_momentum", "SGD keeps a momentum of 0.9",
          _SPEC, {"momentum": 0.9}, "other_momentum",
          when=lambda spec: "momentum" in spec.algorithm.uses, suspects=_UPDATES),
    Fault("optimizer", "one_group", "every group gets the first group's settings",
          _SPEC, {"groups": False}, "one_group", ("groups",), lambda spec: spec.groups, _UPDATES),
    Fault("optimizer", "step_ahead", "building the optimizer takes a step on zero gradients",
          "steps:HiddenStep", None, "adam_ahead decayed_by_hidden_step", when=_adam,
          suspects=("test_updates", "test_gradients")),
    Fault("optimizer", "left_out", "a layer that was replaced is not in the optimizer",
          _MODEL, "freeze_a_matrix", "gradient_lost not_in_optimizer",
          suspects=("test_gradients", "test_updates")),
    Fault("optimizer", "unused_decays", "a tensor without a gradient is decayed",
          _MODEL, "touch_unused", "unused_updated", when=_AWKWARD, suspects=_UPDATES),
    Fault("schedule", "constant_rate", "the schedule never reaches the device",
          _SPEC, {"schedule": "constant"}, "schedule_ignored", ("schedule",), _scheduled, _UPDATES),
    Fault("schedule", "long_warmup", "the warm-up is one step too long",
          _SPEC, "long_warmup", "warmup_too_long", ("schedule",), _scheduled, _UPDATES),
    Fault("schedule", "scale_stuck", "the loss scale never grows",
          _SPEC, {"scale_growth_steps": 1000}, "loss_scale_stuck",
          ("dynamic_loss_scale",), _dynamic,
          _UPDATES),
    Fault("precision", "buffer_narrowed", "a float32 buffer passes through bf16",
          _MODEL, "round_buffers", "through_bf16", when=_AWKWARD),
    Fault("precision", "weights_narrowed", "weights pass through fp16 on their way in",
          _MODEL, "round_weights", "through_fp16", when=lambda spec: spec.precision == "fp32"),
    Fault("precision", "strides_ignored", "a non-contiguous parameter is read as contiguous",
          _MODEL, "ignore_strides", "strides_ignored", when=_AWKWARD),
    Fault("precision", "activations_narrowed", "an fp32 block's output passes through bf16",
          _MODEL, "round_block_output", "output_narrowed",
          when=lambda spec: spec.precision == "fp32"),
    Fault("precision", "norm_eps", "one LayerNorm has an eps of 1e-3",
          _MODEL, "widen_norm_eps", "forward_in_module", when=_TIED),
    Fault("compiler", "tanh_gelu", "every GELU takes the tanh form",
          _MODEL, "approximate_gelu", "tanh_gelu", when=_on("bert")),
    Fault("compiler", "wrong_fusion", "a product that is fused with its GELU loses its bias",
          _MODEL, "fuse_without_bias", "fused_wrongly forward_in_module", when=_on("gpt")),
    Fault("compiler", "stale_recompile", "a graph for a new shape keeps the first one's divisor",
          _GAIN, "first_size", "recompiled", ("several_shapes",), _on("gpt_ragged")),
    Fault("evaluation", "evaluates_training", "evaluation runs in training mode",
          _MODEL, "ignore_eval", "evaluated_in_training_mode",
          ("evaluation",), _AWKWARD, ("test_evaluation",)),
    Fault("evaluation", "evaluation_trains", "evaluation takes a step",
          "steps:TrainingEvaluation", None, "evaluation_disturbs", ("evaluation",),
          suspects=("test_evaluation",)),
    Fault("kernel", "attention_leaks", "attention's softmax gives later tokens some weight",
          "kernels:WrongInEvaluationToo", "attention_leaks", "open_to_later wrong_kernel",
          ("dispatcher",), _on("gpt"), ("test_objective", "test_gradients")),
    _kernel("silu_backward", "SiLU's backward drops a term", "silu_backward"),
    _kernel("gelu_backward", "GELU's backward takes the tanh form", "gelu_backward"),
    _kernel("norm_bias", "LayerNorm's bias misses the last row", "native_layer_norm_backward"),
    _kernel("softmax_backward", "softmax's row sum misses a term", "_softmax_backward_data"),
    _kernel("embedding_race", "of repeated ids, the last write wins", "embedding_dense_backward"),
    _kernel("embedding_padding", "the padding row is not skipped", "embedding_dense_backward"),
    _kernel("scatter_race", "writes to one place race",
            "index_add scatter_add index_put _index_put_impl_"),
    _kernel("strided_convolution", "with a stride, a column is missed", "convolution_backward"),
    _kernel("grouped_convolution", "with groups, a column is missed", "convolution_backward"),
    _kernel("pooling_race", "overlapping windows overwrite", "max_pool2d_with_indices_backward"),
    _kernel("rsqrt_estimate", "rsqrt has 11 bits", "rsqrt"),
    _kernel("attention_groups", "query heads read the wrong key head", "_scaled_dot_product"),
    _kernel("attention_diagonal", "causal backward masks the diagonal", "_scaled_dot_product"),
    _kernel("product_over_128", "a sum of over 128 terms loses the last", "mm addmm bmm"),
    _kernel("product_over_256", "a sum of over 256 terms loses the last", "mm addmm bmm"),
    _kernel("product_tail", "a partial tile of 32 terms is dropped", "mm addmm bmm"),
    _kernel("product_column", "past 256 columns, the last is not written", "mm addmm bmm"),
    _kernel("narrow_sum", "a bf16 sum has a bf16 accumulator", "sum", "bf16"),
    _kernel("strided_write_lost", "a write to a strided weight is lost", "addcdiv_"),
    _rarely_reached("store_overruns", "a fill stores whole vectors, past the end", "fill_"),
    _rarely_reached("unset_is_read", "a bias is read though beta is 0", "addmv", "reads_too_much"),
    _rarely_reached("narrow_tiles", "tiles are added up in bf16", "mv", "narrow_accumulator"),
    _rarely_reached("empty_crashes", "an empty input ends the process", "cummax"),
    _kernel("fp8_flush", "a cast to fp8 flushes subnormal numbers", "_to_copy"),
    _kernel("fp8_bytes_misread", "a product reads e5m2 bytes as e4m3", "_scaled_mm"),
    _kernel("int8_saturates", "an int8 product has a 16-bit accumulator", "_int_mm"),
    _draws("narrow_normal", "normal numbers have 90% of their spread", "normal_"),
    _draws("counter_stuck", "uniform numbers are the same in every call", "uniform_"),
    _draws("dropout_period", "dropout's mask repeats after 4,096 elements", "native_dropout"),
    _draws("seed_ignored", "permutations come from a generator that no seed reaches", "randperm"),
    Fault("chance", "one_bad_run", "one run in five trains on other rows",
          "chance:BadRun", None, "intermittent"),
    Fault("chance", "rare_call", "one call of LayerNorm in 100 has a flipped bit",
          "chance:ChancyKernel", "rare_call", "intermittent", ("dispatcher",), _TIED,
          ("test_soak",), "native_layer_norm"),
    Fault("chance", "rare_step", "every third try at one step trains on other rows",
          "chance:BadStep", None, "intermittent", suspects=("test_soak",)),
    _lowering("lowered_cumsum", "a running sum leaves out its own element", "cumsum"),
    _lowering("fused_silu", "SiLU's fused gradient lacks a term", "silu_backward"),
    _lowering("symbolic_softmax", "with symbolic sizes, softmax forgets the last column",
              "_softmax", "symbolic_sizes"),
    Fault("resume", "optimizer_lost", "only the weights and the step come back",
          "saves:Forgetful", "always", "optimizer_reset state_reset state_and_schedule_reset",
          when=_adam, suspects=_RESUME),
    Fault("resume", "old_state_kept", "a trainer that has trained keeps its optimizer",
          "saves:Forgetful", "once_trained", "optimizer_not_loaded",
          suspects=("test_resume_into_a_trainer_that_has_trained",)),
    Fault("resume", "nothing_loaded", "a load finds no file and goes on",
          "saves:Forgetful", "everything", "weights_reset",
          suspects=(*_RESUME, "test_checkpoint_before_the_first_step", "test_continue_on_the_cpu")),
    Fault("resume", "frozen_lost", "frozen tensors are not restored",
          "saves:FrozenLost", None, "weights_reset", when=_AWKWARD, suspects=_RESUME),
    Fault("resume", "position_lost", "the data starts again from its first row",
          "saves:Miscounted", "position", "counters_reset", suspects=_RESUME),
    Fault("resume", "step_off_by_one", "the step comes back one too low",
          "saves:Miscounted", "step", "step_off_by_one", suspects=_RESUME),
    Fault("resume", "random_state_lost", "the random state is not restored",
          "saves:RandomLost", None, "random_state_lost", ("dropout",), _drops, _RESUME),
    Fault("resume", "too_much_loaded", "a load of weights alone brings the optimizer too",
          "saves:Greedy", None, "optimizer_came_along", when=lambda spec: spec.algorithm.slots,
          suspects=("test_weights_only_load",)),
    Fault("resume", "latest_loaded", "a load of weights alone takes the latest checkpoint",
          "saves:FollowsLatest", None, "later_checkpoint",
          suspects=("test_the_earlier_of_two_checkpoints_loads",)),
    Fault("resume", "read_in_half", "another stack's weights are read in fp16",
          "saves:HalfReader", None, "through_fp16", suspects=("test_continue_from_the_cpu",)),
    Fault("save", "stale_checkpoint", "a save writes the state of the start",
          "saves:Stale", "checkpoint", "stale_checkpoint", suspects=_RESUME),
    Fault("save", "save_steps", "reading the optimizer for a save takes a hidden step",
          "saves:SteppingSave", None, "save_takes_a_step", when=_adam, suspects=_SAVES),
    Fault("save", "save_draws", "a save consumes random numbers",
          "saves:DrawingSave", None, "save_draws", ("dropout",), _drops, _SAVES),
    Fault("save", "overwrites", "a second save at one step replaces the first",
          "saves:Overwriting", None, "same_name", ("never_overwrites",),
          suspects=("test_two_saves_at_one_step_both_open",)),
    Fault("save", "ranks_apart", "the ranks save under different names",
          "saves:NamedApart", None, "ranks_name_apart", ("ranks", "one_path"), suspects=_SAVES),
    Fault("save", "text_order", "the latest checkpoint is chosen by its name as text",
          "saves:TextOrder", None, "ordered_as_text", ("checkpoint_listing",),
          suspects=("test_latest_is_chosen_by_number",)),
    Fault("save", "stale_export", "the export has the host's weights, which never trained",
          "saves:Stale", "export", "stale_export", ("export",), _PADDED,
          ("test_export_opens_with_from_pretrained",)),
    Fault("damage", "damage_forgiven", "a load that fails starts afresh without a word",
          "damage:Forgiving", "always", "load_skips",
          suspects=("test_damaged_files_are_refused",)),
    Fault("damage", "random_state_skipped", "a load goes on without its random-state file",
          "damage:RandomSkipped", None, "random_state_skipped",
          suspects=("test_damaged_files_are_refused",)),
    Fault("damage", "not_strict", "a load of weights alone takes any model's checkpoint",
          "damage:Forgiving", "weights_only", "names_unchecked",
          suspects=("test_another_models_checkpoint_is_refused",)),
    Fault("damage", "save_error_hidden", "a save onto a full disk reports success",
          "damage:QuietSave", None, "save_hides_error", ("atomic_saves",),
          suspects=("test_a_save_that_is_cut_short",)),
    Fault("memory", "kernel_leaks", "the backward pass of LayerNorm never frees its workspace",
          "memory:LeakyKernel", None, "kernel_leaks", ("dispatcher",), suspects=_MEMORY,
          operators="native_layer_norm_backward"),
    Fault("memory", "step_leaks", "each step keeps a copy of a weight",
          "memory:Hoarding", None, "step_leaks", suspects=_MEMORY),
    Fault("masks", "mask_ignored", "a mask that is set after training began does nothing",
          "masks:Ignored", None, "no_mask", ("sparsity",), _sparse, ("test_masks_hold",)),
    Fault("masks", "mask_late", "a mask takes effect one step late",
          "masks:Late", None, "mask_late", ("sparsity",), _sparse, ("test_masks_hold",)),
    Fault("masks", "new_mask_wins", "a resume keeps its own weight mask",
          "masks:NotRestored", None, "mask_not_restored weights_reset", ("sparsity",), _sparse,
          ("test_the_checkpoints_weight_mask_is_restored",)),
    Fault("masks", "saved_mask_wins", "a resume takes the checkpoint's momentum mask",
          "masks:Restored", None, "saved_mask_wins", ("momentum_masks",),
          suspects=("test_the_new_runs_momentum_mask_wins",
                    "test_no_momentum_mask_comes_from_a_checkpoint")),
)
# fmt: on

BY_NAME: Mapping[str, Fault] = {fault.name: fault for fault in FAULTS}
BEYOND_A_PLUGIN = {
    "throughput counts the steps before a resume": "truestep counts the timed steps itself",
}
"""Reported faults that have no place in any target, and why."""
NO_PLACE = "no place for the fault: "
"""The start of the reason of a run in which a worker could not plant the fault."""
