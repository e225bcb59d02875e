"""Each link of `truestep watch`, on loops that are sound and on the same loops with a fault."""

import functools
import sys

import pytest
import torch
import unusual_loops
from forked_watch import outcome, watch
from training_loops import gan, language_model, regression

pytestmark = pytest.mark.filterwarnings("ignore")

SOUND = [
    *("", "dropout", "autocast dropout", "fp16 clip", "fp16 overflow", "fp16 fused", "warmup"),
    *("recompute dropout", "recompute reentrant dropout", "tensor_hook", "filled", "masters"),
    *("squares", "half_squares", "summed", "summed undivided", "row_sums", "class_weights"),
    *("smoothed", "two_terms", "two_halves", "preference", "ragged by_step_tokens"),
    *("short_window", "divided_later", "clip", "clip_groups", "clip_by_hand", "pruned"),
    *("summed_squares", "squares_by_row", "masked_squares"),
    *(
        "in_place",
        "opaque",
        "mean_by_hand",
        "one_taken_away",
        "clip_in_two_calls",
        "reads_state resets_count",
    ),
    *("keeps_zeros", "dropout evaluates", "lion", "SGD", "RMSprop", "NAdam", "ASGD", "Adafactor"),
]
ODD = {
    "wrong_backward": "backward:not_the_derivative",
    "wrong_backward autocast": "backward:not_the_derivative",
    "recompute dropout fresh_mask": "backward:unlike_its_forward",
    "recompute reentrant frozen_prefix": "backward:unlike_its_forward",
    "wrong_in_place": "backward:not_the_derivative",
    "undivided mean_by_hand": "loss:weights_sum",
    "undivided clip_in_two_calls": "loss:weights_sum",
    "straight_through": "?backward:not_the_derivative",
    "reversed": "?backward:not_the_derivative",
    "undivided": "loss:weights_sum",
    "undivided squares": "loss:weights_sum",
    "undivided two_terms clip": "loss:weights_sum",
    "undivided preference": "loss:weights_sum",
    "undivided fp16": "loss:weights_sum",
    "hidden": "-loss",
    "hidden_beside": "~loss",
    "squares_by_a_count": "-loss",
    "undivided masked_squares": "loss:weights_sum",
    "undivided squares_by_row": "loss:weights_sum",
    "noise": "-combine",
    "noise_on_one": "~combine",
    "divided_twice": "loss:weights_sum",
    "ragged": "?loss:mean_of_means",
    "ragged by_padded_length": "?loss:other_divisor",
    "stale": "combine:stale",
    "stale clip autocast": "combine:stale",
    "cleared_each_turn": "combine:dropped",
    "cleared_before_step": "-loss combine:dropped -update",
    "stray_factor": "combine:stray_factor",
    "fp16 clipped_too_soon": "combine:clipped_early",
    "clipped_each_turn": "combine:clipped_early",
    "one_left_out": "?update:in_no_optimizer",
    "Muon": "?update:in_no_optimizer",
    "optimizer_of_a_copy": "-loss -combine update:no_gradients ?update:in_no_optimizer",
    "bf16 tiny_rate": "?update:swallowed",
    "masters one_master_unused": "update:not_its_master",
    "freezes": "?loop:stops_training",
    "dropout left_in_eval": "?loop:left_in_evaluation",
    "dropout evaluates_noisily": "?loop:noisy_evaluation",
    "same_batch": "?loop:batch_repeats",
    "reads_state": "?loop:steps_too_soon",
}
ON_RANKS = {
    "ddp no_sync clip dropout": "",
    "fsdp2 clip": "",
    "by_hand": "",
    "ddp same_rows": "replicas:same_rows",
    "fsdp2 same_rows": "replicas:same_rows",
    "by_hand same_rows": "replicas:same_rows",
    "ddp bypass": "combine:unreduced replicas:unlike_rank_0",
    "ddp never_synced": "combine:unreduced replicas:unlike_rank_0",
    "ddp never_synced local": "?combine:unreduced -replicas",
    "ddp never_synced averaged": "",
    "ddp drifts": "replicas:unlike_rank_0",
    "fsdp2 stale": "combine:stale",
    "by_hand but_one": "combine:unreduced ~replicas",
    "by_hand own_seeds": "replicas:unlike_rank_0",
    "by_hand clipped_too_soon": "combine:clipped_early",
    "summed_by_hand": "loss:weights_sum",
    "": "?combine:unreduced -replicas",
}


def script(loop, flags, **more):
    return functools.partial(loop, *flags.split(), **more)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "right"), {**dict.fromkeys(SOUND, ""), **ODD}.items())
def test_a_hand_written_loop(tmp_path, flags, right):
    assert outcome(watch(tmp_path, script(language_model, flags), steps=2)) == right


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "right"), ON_RANKS.items())
def test_two_ranks(tmp_path, flags, right):
    assert outcome(watch(tmp_path, script(language_model, flags), ranks=2, steps=2)) == right


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "flags", "right"),
    [
        *(
            (gan, flags, "")
            for flags in ("", "penalty", "spectral clamped", "fresh_fakes takes_turns")
        ),
        (gan, "leaks", "?combine:leaked"),
        (regression, "lstm", ""),
        (regression, "lstm unbiased", ""),
        (regression, "no_optimizer", ""),
        (regression, "no_optimizer stale", "combine:stale"),
        (regression, "no_optimizer signs", "-update"),
        *((regression, flags, "") for flags in ("closure", "lbfgs", "bare", "teacher")),
        *((regression, flags, "") for flags in ("adversarial", "sharpness", "functional")),
    ],
)
def test_other_ways_to_train(tmp_path, loop, flags, right):
    links = watch(tmp_path, script(loop, flags))
    assert outcome(links) == right
    assert not links["backward"].verdict.notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "right"),
    [
        *((name, 1, "") for name in ("sparse", "stepped_in_backward", "meta_learning", "mapped")),
        *((name, 1, "") for name in ("reparametrized", "lazy", "complex_weights")),
        ("scripted", 1, "~backward"),  # from its second call on, TorchScript hides its graph
        *((name, 1, "") for name in ("self_distilled", "policy_gradient")),
        ("stepped_twice", 1, "combine:stale"),
        ("never_unscaled", 1, "combine:stray_factor"),
        ("optimizer_of_the_old_head", 1, "?update:in_no_optimizer"),
        *((name, 2, "") for name in ("sharded_optimizer", "compressed", "partly_unused")),
        *((name, 2, "") for name in ("sharded_in_bf16", "contrastive")),
        ("tensor_parallel", 2, ""),
        *((name, 2, "") for name in ("averaging_hook", "narrowing_hook")),
        ("summing_hook_on_a_divided_loss", 2, ""),
        ("sparsifying_hook", 2, "-combine"),
        ("summing_hook", 2, "combine:stray_factor"),
        ("constant_hook", 2, "combine:unexplained"),
        ("slightly_off_behind_a_hook", 2, "combine:unexplained"),
        *((name, 1, "") for name in ("drops_a_spike", "drops_the_first_window")),
        ("drops_by_going_on", 1, ""),
        ("drops_every_other", 1, "combine:dropped"),
        ("functional_gradients", 1, "-backward -loss -combine"),
        ("rate_on_one_rank", 2, "replicas:unlike_rank_0"),
    ],
)
def test_less_common_ways_to_train(tmp_path, name, ranks, right):
    train = functools.partial(unusual_loops.run, getattr(unusual_loops, name))
    assert outcome(watch(tmp_path, train, ranks, steps=2)) == right


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "right"),
    [
        ("squares divided_again", "?loss:weights_sum"),
        ("two_terms divided_again", "?loss:weights_sum"),
        ("multiplied_again", "?loss:weights_sum"),
        ("divided_again", "loss:weights_sum"),
        ("two_halves", ""),
        ("two_halves_and_more", ""),
    ],
)
def test_a_loss_that_sums_to_one_half_with_two_micro_batches(tmp_path, flags, right):
    assert outcome(watch(tmp_path, script(language_model, flags, turns=2), steps=1)) == right


def test_a_link_that_compared_nothing_is_not_sound(tmp_path):
    loss = watch(tmp_path, script(language_model, "summed_squares"), steps=1)["loss"]
    assert (loss.applies, loss.verdict.judged) == (False, 0)


def test_a_finding_names_its_line_and_its_cause(tmp_path):
    links = watch(tmp_path, script(language_model, "cleared_each_turn"), steps=1)
    finding = links["combine"].verdict.findings[0]
    file, _, number = finding.line.rpartition(":")
    with open(file, encoding="utf-8") as source:
        assert "optimizer.zero_grad()" in source.readlines()[int(number) - 1]
    assert (finding.tensor, finding.cause) == ("embed.weight", "cleared_too_soon")


def test_a_wrong_kernel_is_named(tmp_path):
    def train():
        library = torch.library.Library("aten", "IMPL")
        library.impl("tanh_backward", lambda gradient, y: gradient * (1 - y), "CPU")
        regression()

    links = watch(tmp_path, train)
    assert [finding.tensor for finding in links["kernels"].verdict.findings] == [
        "aten.tanh_backward"
    ]
    assert "tanh_backward" in links["kernels"].scripts[0]


def test_torchs_optimizer_is_held_to_torchs_code(tmp_path):
    def train():
        module = sys.modules["torch.optim.sgd"]
        real = module.sgd
        module.sgd = lambda *args, **kwargs: real(*args, **{**kwargs, "dampening": 0.1})
        regression()

    assert outcome(watch(tmp_path, train)) == "update:over_limit"


def test_a_step_that_cannot_be_recorded_still_ends_the_script(tmp_path):
    def train():
        torch.nn.Parameter._fsdp_flattened = True
        language_model("wrong_backward", turns=1)

    links = watch(tmp_path, train)
    unjudged = "-objective -loss -combine -update -settings -loop"
    assert outcome(links) == f"backward:not_the_derivative {unjudged}"
    assert "FSDP" in links["update"].unjudged
    assert len(list(tmp_path.glob("*/*/pass*.json"))) == 3


def test_the_recorder_changes_no_result_and_no_random_stream(tmp_path):
    def train(name):
        language_model("dropout", "lion", "recompute", file=tmp_path / name)

    watch(tmp_path, functools.partial(train, "watched"))
    with torch.random.fork_rng():
        train("alone")
    watched, alone = (torch.load(tmp_path / name) for name in ("watched", "alone"))
    assert torch.equal(watched["random"], alone["random"])
    torch.testing.assert_close(watched["model"], alone["model"], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "right", "cause"),
    [
        ("dropout fp16", "", None),
        ("warmup", "", None),
        ("lose_model", "resume:not_as_saved", "weights_not_loaded"),
        ("lose_optimizer", "resume:missing resume:other_setting", "optimizer_not_loaded"),
        ("lose_schedule warmup", "resume:other_setting", "schedule_not_loaded"),
        ("lose_scaler fp16", "resume:other_number", "scaler_not_loaded"),
        ("lose_rows", "?resume:differs", "data_starts_again"),
        ("lose_random dropout", "?resume:differs", "random_state_lost"),
        ("counts_steps", "resume:over_limit", "something_else_lost"),
        (
            "lose_model lose_optimizer lose_schedule lose_rows",
            "resume:not_as_saved",
            "nothing_restored",
        ),
    ],
)
def test_a_resume_says_what_was_lost(tmp_path, flags, right, cause):
    train = script(language_model, flags, file=tmp_path / "saved", turns=1)
    resume = watch(tmp_path, train, resume=functools.partial(train, resumes=True))["resume"]
    assert outcome({"resume": resume}) == right
    found = [*resume.verdict.findings, *resume.warnings.findings]
    assert [finding.cause for finding in found[:1]] == [cause] * bool(cause)


def test_a_resume_without_overlap_says_what_to_change(tmp_path):
    links = watch(tmp_path, language_model, resume=script(language_model, "other_seed"))
    assert "raise --steps" in links["resume"].unjudged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "second", "right"),
    [
        ("clip", "", ""),
        ("autocast", "", ""),
        ("ragged by_step_tokens Adafactor", "", ""),
        ("", "recompute autocast", ""),
        ("", "undivided", "same-as:over_limit"),
        ("ragged", "", "same-as:over_limit"),
        ("", "other_rate", "same-as:other_setting"),
        ("", "Adamax", "same-as:other_setting"),
        ("", "other_seed", "other weights"),
        ("", "same_batch", "other rows"),
        ("dropout", "", "other random numbers"),
    ],
)
def test_two_splits_of_a_batch(tmp_path, both, second, right):
    first = script(language_model, both, turns=1, size=6)
    link = watch(tmp_path, first, same_as=script(language_model, f"{both} {second}"))["same-as"]
    if " " in right:
        assert right in " ".join([link.unjudged, *link.gaps])
        assert not link.verdict.findings
    else:
        assert outcome({"same-as": link}) == right
        assert not link.verdict.notes


@pytest.mark.slow
def test_one_rank_against_two_that_shard(tmp_path):
    first, second = script(language_model, "clip", size=4), script(language_model, "clip fsdp2")
    links = watch(tmp_path, first, same_as=second, other_ranks=2)
    assert outcome(links) == ""
    assert "3 steps" in links["same-as"].summary
