"""Every key that DeepSpeed 0.18 to 0.20 reads from a config, and what truestep does with it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from truestep_deepspeed.settings import SIZE_THRESHOLDS


class Use(enum.Enum):
    GIVEN = "the engine gets it as written, and the CPU's result must not change"
    MIRRORED = "user_config.py carries it over to the cases, so that the CPU follows it"
    HARMLESS = "it bears on no result, and is left out"


@dataclass(frozen=True)
class Unjudged:
    """A feature that truestep cannot run, unless the value switches it off."""

    why: str
    off: tuple[object, ...] = (False,)
    switch: str = "enabled"
    """For a section, the key that holds that value."""

    def is_off(self, value: object) -> bool:
        if isinstance(value, dict):
            return bool(self.switch) and (not value or value.get(self.switch, ...) in self.off)
        return value in self.off or (value is None and self.off != (True,))


Table: TypeAlias = "Mapping[str, Use | Unjudged | Table]"


def _each(rule: Use | Unjudged, names: str) -> dict[str, Use | Unjudged]:
    return dict.fromkeys(names.split(), rule)


_QUANTIZES = Unjudged("the CPU does not quantize")
_NARROW = Unjudged("the CPU keeps master weights and optimizer state in fp32")
_OTHER_UPDATE = "the CPU does not follow this form of the optimizer"
_OTHER_OFFLOAD = "truestep cannot read this offload engine's state"
_REMOVED = Unjudged("truestep does not run this feature, which DeepSpeed 0.20 has dropped")
SCALER = """loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
    min_loss_scale"""
SIZES = (
    *SIZE_THRESHOLDS,
    *("stage3_prefetch_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"),
    *("stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
)

_OFFLOAD = {"device": Use.MIRRORED, **_each(Use.GIVEN, "nvme_path buffer_count pin_memory")}
_ZERO: Table = {
    **dict.fromkeys(("stage", *SIZES), Use.MIRRORED),
    **_each(
        Use.GIVEN,
        """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce overlap_comm
        allgather_partitions compute_grad_norm retain_gpu_grad_partition_until_step
        load_from_fp32_weights elastic_checkpoint cpu_offload cpu_offload_param
        cpu_offload_use_pin_memory gather_16bit_weights_on_model_save
        stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
        module_granularity_threshold stage3_module_granularity_threshold
        use_all_reduce_for_fetch_params stage3_use_all_reduce_for_fetch_params
        allgather_sequential stage3_allgather_sequential ignore_unused_parameters legacy_stage1
        round_robin_gradients parameter_alignment memory_efficient_linear override_module_apply
        pipeline_loading_checkpoint enable_sanity_checks save_muon_momentum_buffer_in_memory
        leaf_module""",
    ),
    "log_trace_cache_warnings": Use.HARMLESS,
    "offload_param": {**_OFFLOAD, **_each(Use.GIVEN, "buffer_size max_in_cpu")},
    "offload_optimizer": {
        **_OFFLOAD,
        **_each(Use.GIVEN, "pipeline_read pipeline_write fast_init cpuadam_cores_perc"),
        "ratio": Unjudged("truestep cannot read an optimizer that is partly offloaded", (1,)),
        "super_offload": Unjudged(_OTHER_OFFLOAD),
    },
    **_each(Unjudged(_OTHER_OFFLOAD, (), switch=""), "zenflow reflow"),
    **_each(
        _QUANTIZES,
        """zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients
        zeropp_loco_param""",
    ),
    "zero_hpz_partition_size": Unjudged("truestep runs no secondary partition", (0, 1)),
    "mics_shard_size": Unjudged(_REMOVED.why, (-1, 0)),
    "mics_hierarchical_params_gather": _REMOVED,
}

PRECISIONS: Mapping[str, Table] = {
    "fp16": {
        **_each(Use.MIRRORED, f"enabled {SCALER}"),
        "auto_cast": Unjudged("the CPU does not round a model's inputs"),
        "fp16_master_weights_and_grads": _NARROW,
    },
    "bf16": {
        "enabled": Use.MIRRORED,
        **_each(Use.GIVEN, "immediate_grad_update check_grad_overflow"),
        **_each(_NARROW, "bf16_master_weights_and_grads bf16_optimizer_states"),
    },
}

TOP: Table = {
    **_each(
        Use.MIRRORED,
        """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
        gradient_clipping zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    ),
    **_each(
        Use.GIVEN,
        """managed_gradient_accumulation communication_data_type prescale_gradients
        gradient_predivide_factor disable_allgather seq_parallel_communication_data_type
        use_data_before_expert_parallelism""",
    ),
    **_each(
        Use.HARMLESS,
        """tensorboard wandb comet csv_monitor flops_profiler comms_logger timers log_level
        steps_per_print wall_clock_breakdown memory_breakdown dump_state disable_python_gc
        vocabulary_size dataloader_drop_last data_parallel_size aio""",
    ),
    "zero_optimization": _ZERO,
    "optimizer": {**_each(Use.MIRRORED, "type params"), "legacy_fusion": Unjudged(_OTHER_UPDATE)},
    "scheduler": _each(Use.MIRRORED, "type params"),
    **PRECISIONS,
    "data_types": {
        **_each(Use.GIVEN, "grad_accum_dtype param_dtype buffer_dtype"),
        "keep_in_fp32_modules": Unjudged("the CPU gives all weights one type", ("auto", [])),
    },
    "activation_checkpointing": {
        **_each(
            Use.GIVEN,
            """partition_activations cpu_checkpointing contiguous_memory_optimization
            number_checkpoints synchronize_checkpoint_boundary""",
        ),
        "profile": Use.HARMLESS,
    },
    "checkpoint": {
        **_each(Use.GIVEN, "tag_validation use_node_local_storage checkpoint_serialization"),
        "parallel_write": {"pipeline_stage": Use.GIVEN},
        "load_universal": Unjudged("the cases load checkpoints as DeepSpeed saves them"),
        "writer": Unjudged("the cases use DeepSpeed's default writer", (), switch=""),
    },
    "torch_autocast": {
        **_each(Use.MIRRORED, "enabled dtype"),
        "lower_precision_safe_modules": Use.GIVEN,
    },
    "tensor_parallel": Unjudged(
        "only deepspeed:autotp runs tensor parallelism", (0, 1), "autotp_size"
    ),
    "sequence_parallel_size": Unjudged("truestep runs no sequence parallelism", (1,)),
    "expert_parallel": Unjudged("truestep runs no expert parallelism"),
    "pipeline": Unjudged("a config of your own runs data parallel, and not as a pipeline"),
    "compile": Unjudged("truestep does not run DeepCompile", switch="deepcompile"),
    "gradient_allreduce_op": Unjudged("the CPU averages over the ranks", ("mean", "MEAN")),
    "deterministic_mode": Unjudged("it would change every later run in the same worker"),
    "hybrid_engine": Unjudged("truestep does not run the hybrid engine"),
    "autotuning": Unjudged("it trains with settings that are not in this file"),
    "data_efficiency": Unjudged("the CPU does not sample data or drop tokens as it does"),
    "datastates_ckpt": Unjudged("the cases use DeepSpeed's default writer", (), switch=""),
    **_each(_QUANTIZES, "quantization weight_quantization"),
    **_each(
        _REMOVED,
        """amp nebula compression_training quantize_training sparse_gradients eigenvalue
        sparse_attention elasticity graph_harvesting curriculum_learning progressive_layer_drop""",
    ),
}

_TORCH = {
    **_each(Use.GIVEN, "foreach fused"),
    **_each(Unjudged(_OTHER_UPDATE), "maximize differentiable"),
}
ADAM: Table = {
    **_TORCH,
    **_each(Use.MIRRORED, "lr betas eps weight_decay"),
    **_each(Use.GIVEN, "torch_adam adam_w_mode set_grad_none capturable"),
    "amsgrad": Unjudged(_OTHER_UPDATE),
    "bias_correction": Unjudged(_OTHER_UPDATE, (True,)),
    "fp32_optimizer_states": Unjudged(_NARROW.why, (True,)),
}
SGD: Table = {
    **_TORCH,
    **_each(Use.MIRRORED, "lr momentum weight_decay"),
    **_each(Unjudged(_OTHER_UPDATE), "nesterov dampening"),
}
MUON: Table = {
    **ADAM,
    "momentum": Use.MIRRORED,
    "ns_method": Use.GIVEN,
    **_each(Unjudged(_OTHER_UPDATE), "muon_lr adam_lr per_head_muon"),
}

_FROM_THE_START = Unjudged("the cases start at the schedule's beginning", (-1,))
_WARMUP: Table = {
    "warmup_num_steps": Use.MIRRORED,
    "warmup_type": Use.GIVEN,
    "last_batch_iteration": _FROM_THE_START,
}
SCHEDULERS: Mapping[str, Table] = {
    "WarmupLR": {**_WARMUP, **_each(Use.MIRRORED, "warmup_min_lr warmup_max_lr")},
    "WarmupDecayLR": {
        **_WARMUP,
        **_each(Use.MIRRORED, "warmup_min_lr warmup_max_lr total_num_steps"),
    },
    "WarmupCosineLR": {
        **_WARMUP,
        **_each(Use.MIRRORED, "warmup_min_ratio cos_min_ratio total_num_steps"),
    },
    "LRRangeTest": {
        **_each(Use.MIRRORED, "lr_range_test_min_lr lr_range_test_step_size"),
        **_each(Use.GIVEN, "lr_range_test_step_rate lr_range_test_staircase"),
        "last_batch_iteration": _FROM_THE_START,
    },
    "OneCycle": {
        **_each(Use.MIRRORED, "cycle_min_lr cycle_max_lr decay_step_size"),
        **_each(Use.MIRRORED, "cycle_first_step_size cycle_second_step_size"),
        **_each(
            Use.GIVEN, "decay_lr_rate cycle_momentum cycle_min_mom cycle_max_mom decay_mom_rate"
        ),
        **_each(
            Unjudged("the CPU's cycle has no stairs", (0,)),
            "cycle_first_stair_count cycle_second_stair_count",
        ),
        "last_batch_iteration": _FROM_THE_START,
    },
}
