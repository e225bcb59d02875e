"""Which check runs on what, at each level. docs/coverage.md shows what this comes to.

A quoted name is a theme of themes.py. A row holds at both levels unless it names one, and on
every configuration unless it names a share, which a plugin hands out in `Config.takes`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from truestep.testing import Scope, cases
from truestep_suites import changes, specs
from truestep_suites.compiled import for_the_compiler
from truestep_suites.matrix import pairs, some_pairs, variants
from truestep_suites.rows import (
    Check,
    Row,
    alike_without_shares,
    compiles_without_shares,
    first_able,
    first_of,
    has,
    if_it_runs,
    in_fp32,
    lacks,
    with_trait,
)
from truestep_suites.themes import builds_are_cheap

_Test = TypeVar("_Test", bound=Callable[..., None])


def _on_our_workloads(scope: Scope) -> bool:
    return not scope.chosen_workloads


def _on_given_workloads(scope: Scope) -> bool:
    return bool(scope.chosen_workloads)


def _has_time_for_kernels(scope: Scope) -> bool:
    return _on_our_workloads(scope) and (scope.level == "full" or not scope.config.compiles)


def _shows_calls(scope: Scope) -> bool:
    return scope.shows_calls


def _evaluates_on_one_rank(scope: Scope) -> bool:
    config = scope.config
    is_alone = not (config.replicated or config.distributed or config.mesh)
    return is_alone and scope.shows_calls and config.has("evaluation")


# Rows that several checks have.
PAIRS = Row(pairs, level="full")
SOME_PAIRS = Row(some_pairs, level="full", dealt=True)
TRAINING = Row(
    *("everything", "plain", "awkward", "fp16", "bf16", "probe", "branching"),
    PAIRS,
    first_of(
        Row(variants("plain", "bf16", "everything"), share="bert_variants"),
        variants("plain", "bf16"),
    ),
)
KERNELS = Row(
    *("decoder", "decoder_bf16", "experts", "vision"),
    share="kernels",
    when=_has_time_for_kernels,
    then=if_it_runs,
)
OUR_OWN_CALLS = Row(
    Row("probe", share="kernels", when=_on_our_workloads),
    share="operators",
    when=_shows_calls,
    then=if_it_runs,
)
OWN = Row(specs.own_cases)
RAGGED = Row(specs.ragged, when=_on_our_workloads, then=if_it_runs)
RESUMABLE = Row(
    Row("everything", share="resume_bert"),
    *("awkward", "fp16", "probe"),
    Row("dropout", share="resume_dropout"),
    Row(pairs, variants("dropout"), level="full", dealt=True),
    Row("plain", when=lambda scope: scope.compiles),  # its graph is built anyway
)
EXPORTABLE = Row(
    Row(Row("everything", share="export"), Row("bf16", level="full"), then=with_trait("export")),
    then=changes.in_every_layout,
)
ACROSS_RELEASES = Row("everything", "awkward", "fp16", "probe", PAIRS, then=if_it_runs)
# With an optimizer's state to lose, on a graph that is built anyway.
WORTH_SAVING = first_of(
    *(Row(theme, then=if_it_runs) for theme in ("dropout", "awkward", "plain")),
    all_if=compiles_without_shares,
)
DAMAGED = Row(
    Row(WORTH_SAVING, share="damage", when=_on_our_workloads),
    Row(Row(WORTH_SAVING, when=first_able(WORTH_SAVING, "damage_given")), when=_on_given_workloads),
    then=changes.in_every_format,
)
HANDED_OVER = Row(Row("awkward", share="handover"), Row("plain", "everything", level="full"))
SPARSE = Row(Row("sparse", share="weight_masks"), Row(specs.sparse_pairs, level="full"))
MOMENTUM_MASKED = Row(
    Row("momentum_mask", share="momentum_masks"), Row(SOME_PAIRS, then=changes.with_momentum_mask)
)

LOSS_MATCH = {
    "test_gradients": Check(Row(TRAINING, KERNELS, OWN, RAGGED, then=changes.revealing_gradients)),
    "test_updates": Check(
        Row(TRAINING, then=changes.with_known_gradients),
        Row(KERNELS, OWN, when=has("gradients")),
    ),
    "test_later_steps": Check(
        Row("awkward", share="later_steps", when=_on_our_workloads, then=changes.lasting)
    ),
    "test_dropout": Check(
        Row(
            first_of(
                Row(specs.dropout_probe, share="dropout_masks", when=builds_are_cheap),
                Row("dropout", share="dropout_loss"),
                all_if=alike_without_shares,
            ),
            when=_on_our_workloads,  # a user's dropout layers may be unused
            then=in_fp32,
        )
    ),
    "test_backward_under_dropout": Check(
        Row(
            "dropout",
            share="dropout_gradients",
            when=lambda scope: not scope.compiles,
            then=changes.revealing_gradients,
        )
    ),
    "test_buffers": Check(
        Row(TRAINING, then=with_trait("buffers")),
        # Under recompute, a known failure would cover for any other fault.
        Row(Row("awkward", then=with_trait("buffers")), then=changes.without_recompute),
        Row(
            Row("awkward", then=with_trait("buffers")),
            when=builds_are_cheap,
            then=changes.in_16_bits,
        ),
    ),
    "test_loss_curve": Check(Row(Row("everything", share="loss_curve"), SOME_PAIRS, then=in_fp32)),
    "test_replicas_agree": Check(
        Row(TRAINING, when=lambda scope: scope.config.distributed, then=if_it_runs)
    ),
    "test_unobserved_run_ends_the_same": Check(
        Row("everything", "awkward", share="unobserved", against=changes.itself),
        Row("plain", SOME_PAIRS, against=changes.itself_left_alone),
    ),
    "test_any_split_gives_the_same_update": Check(
        Row(Row("plain", share="splits"), SOME_PAIRS, against=changes.another_split),
        needs=["accumulation"],
    ),
    "test_evaluation": Check(
        Row("awkward", share="evaluation"),
        Row("dropout", share="evaluation_dropout", when=builds_are_cheap),
        Row("everything", "fp16", "bf16", level="full", dealt=True),
        needs=["evaluation"],
    ),
    "test_objective": Check(
        Row(
            *("plain", "everything", "bf16"),
            Row("decoder", "decoder_bf16", when=_has_time_for_kernels, then=if_it_runs),
            share="operators",
            when=_evaluates_on_one_rank,
            then=changes.with_one_pass,
        )
    ),
    "test_bert_pretraining_losses": Check(
        Row(specs.richest_bert_on_text, level="quick", share="bert_pretraining"),
        Row(specs.bert_on_text, level="full", when=lambda scope: not scope.shares_checks),
        Row(
            Row(specs.bert_on_text, then=if_it_runs),
            level="full",
            when=lambda scope: scope.shares_checks,
            dealt=True,
        ),
    ),
}

OPERATORS = {
    "test_compiled_operators": Check(Row(for_the_compiler)),
    "test_operators_of_any_size": Check(Row(for_the_compiler), needs=["symbolic_sizes"]),
    "test_operators": Check(
        Row("plain", when=lambda scope: not scope.shows_calls),  # says "unsupported"
        Row(
            KERNELS,
            Row("everything", "fp16", share="kernels", then=changes.with_one_pass),
            Row("plain", "bf16", "dropout", level="full", dealt=True, then=if_it_runs),
            Row(variants("plain", "bf16", "vision"), level="full", dealt=True),
            share="operators",
            when=_shows_calls,
        ),
        Row("awkward", when=_shows_calls, then=changes.with_one_pass),
        Row(specs.large_workloads),
    ),
    "test_other_operators": Check(
        Row(
            Row("probe", Row("fp16", level="full"), share="kernels", when=_on_our_workloads),
            share="operators",
            when=_shows_calls,
            then=if_it_runs,
        )
    ),
    "test_every_operator": Check(OUR_OWN_CALLS),
    "test_random_operators": Check(OUR_OWN_CALLS),
    "test_soak": Check(
        Row(
            "plain",
            Row("everything", "bf16", "vision", share="operators", when=_shows_calls),
            Row(specs.large_workloads, level="quick"),
            when=lambda scope: scope.soak,
            then=if_it_runs,
        )
    ),
}

MEMORY = {
    "test_memory_is_steady": Check(
        Row(
            Row("plain", then=changes.left_alone),  # the benchmark's graph
            Row(
                Row("everything", "vision", "experts", share="operators", when=_shows_calls),
                Row("fp16", "bf16", "decoder", "dropout", level="full", dealt=True),
                when=builds_are_cheap,
                then=if_it_runs,
            ),
            share="later_steps",
            when=_on_our_workloads,
            then=changes.short_at_the_quick_level,
        )
    ),
}

CHECKPOINT = {
    "test_resume_in_a_new_process": Check(
        Row(
            first_of(Row("dropout", then=if_it_runs), Row("everything")),
            when=first_able(Row("dropout"), "new_process", "new_process_spare"),
        )
    ),
    "test_resume_continues_the_same_run": Check(RESUMABLE, Row(OWN, level="full")),
    "test_saving_disturbs_nothing": Check(RESUMABLE),
    "test_resume_into_a_trainer_that_has_trained": Check(
        Row("awkward", share="resume_trained"), Row("fp16", level="full")
    ),
    # Each change of ranks starts new processes.
    "test_resume_on_another_number_of_ranks": Check(
        Row(
            first_of(
                Row("probe", then=if_it_runs), Row("awkward", when=has("resharding")), Row("probe")
            ),
            level="full",
            against=changes.half_the_ranks,
        ),
        needs=["resharding"],
    ),
    "test_save_for_another_release": Check(Row(ACROSS_RELEASES, when=lambda scope: scope.save_to)),
    "test_resume_from_another_release": Check(
        Row(ACROSS_RELEASES, when=lambda scope: scope.resume_from)
    ),
    "test_weights_only_load": Check(Row("awkward", share="weights_only"), Row("probe"), SOME_PAIRS),
    "test_the_earlier_of_two_checkpoints_loads": Check(
        Row(first_of(Row("probe", then=if_it_runs), Row("awkward", "plain", then=if_it_runs)))
    ),
    "test_two_saves_at_one_step_both_open": Check(Row("awkward"), needs=["never_overwrites"]),
    "test_latest_is_chosen_by_number": Check(
        Row("awkward", share="latest"), needs=["checkpoint_listing"]
    ),
    "test_checkpoint_before_the_first_step": Check(
        Row(first_of(EXPORTABLE, Row("everything", share="export"))),
        Row(variants("dropout"), level="full", dealt=True),
    ),
    "test_export_opens_with_from_pretrained": Check(EXPORTABLE, needs=["export"]),
}

DAMAGE = {
    "test_damaged_files_are_refused": Check(DAMAGED),
    "test_another_models_checkpoint_is_refused": Check(Row(DAMAGED, against=changes.another_model)),
    "test_a_save_that_is_cut_short": Check(
        Row(WORTH_SAVING, level="quick", share="cut_short", when=has("atomic_saves")),
        Row(DAMAGED, level="full", share="cut_short"),
    ),
}

HANDOVER = {
    "test_continue_from_the_cpu": Check(Row(HANDED_OVER, then=changes.revealing_gradients)),
    "test_continue_on_the_cpu": Check(HANDED_OVER),
}

MASKS = {
    "test_masks_hold": Check(SPARSE, MOMENTUM_MASKED),
    "test_a_save_leaves_masks_unchanged": Check(SPARSE, MOMENTUM_MASKED),
    "test_the_checkpoints_weight_mask_is_restored": Check(SPARSE),
    "test_the_new_runs_momentum_mask_wins": Check(MOMENTUM_MASKED),
    "test_no_momentum_mask_comes_from_a_checkpoint": Check(MOMENTUM_MASKED),
}

RECOMPUTE = {
    "test_on_equals_off": Check(
        Row("plain", when=lacks("recompute"), against=changes.recompute_on),  # says "unsupported"
        Row(
            Row("everything", share="recompute_bert"),
            Row("dropout", share="recompute_dropout"),
            "awkward",
            SOME_PAIRS,
            Row(variants("dropout", "awkward"), level="full", dealt=True),
            against=changes.recompute_off,
        ),
    ),
    "test_checkpoints_cross": Check(
        Row(
            Row("everything", share="recompute_bert"),
            Row("dropout", "awkward", level="full", dealt=True),
            against=changes.other_layouts_both_ways,
        ),
    ),
}

LARGE = {
    "test_loss_gradients_and_update": Check(
        Row(specs.large_workloads, then=changes.revealing_gradients)
    ),
    "test_resume": Check(Row(specs.large_workloads)),
}

CONVERGENCE = {
    "test_learns_as_the_cpu_does": Check(
        Row(specs.long_run("plain"), level="full", share="converge_plain"),
        Row(specs.long_run("unit"), level="full", share="converge_unit"),
        Row(specs.long_run("plain_16"), level="full", share="converge_plain_16"),
        Row(specs.long_run("unit_16"), level="full", share="converge_unit_16"),
    ),
}

THROUGHPUT = {
    "test_training_step": Check(Row("plain", then=changes.left_alone)),
    "test_size": Check(
        Row(specs.small_benchmark, level="full"),
        Row(specs.large_benchmarks, level="full", share="large_benchmarks"),
    ),
    "test_sweep": Check(Row(specs.sweep_baselines, level="full", against=changes.as_the_baseline)),
}

TABLE = {
    "loss_match": LOSS_MATCH,
    "operators": OPERATORS,
    "memory": MEMORY,
    "checkpoint": CHECKPOINT,
    "damage": DAMAGE,
    "handover": HANDOVER,
    "masks": MASKS,
    "recompute": RECOMPUTE,
    "large": LARGE,
    "convergence": CONVERGENCE,
    "throughput": THROUGHPUT,
}


def from_table(test: _Test) -> _Test:
    """Run the test on the cases that the table gives it."""
    suite = test.__module__.rpartition(".")[2].removeprefix("test_")
    if (check := TABLE.get(suite, {}).get(test.__name__)) is None:
        raise LookupError(f"{suite}::{test.__name__} has no rows; add them in {__file__}")
    cases(check.choose, check.needs)(test)
    return test
