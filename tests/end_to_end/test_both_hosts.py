"""The selftest's faults in plain PyTorch, judged from a trace and as a watched script.

A script states no spec, so a wrong setting shows only beside a sound run, in `same-as`.
"""

import functools
import pickle

import pytest
from forked_watch import watch
from in_process import Bench

from truestep import Progress, RunSpec
from truestep.frontends.selftest.catalog import FAULTS
from truestep.protocol.requests import Logging, Resume
from truestep.protocol.watched import COMPARISONS
from truestep.worker.session import PreparedModel

pytestmark = [pytest.mark.verify, pytest.mark.filterwarnings("ignore")]

GPT = RunSpec("gpt", accumulation=3)
ADAM = RunSpec("gpt", optimizer="adamw")
AWKWARD = RunSpec("awkward", optimizer="adamw")
SCHEDULED = ADAM.replace(schedule="cosine")
SCALED = ADAM.replace(precision="fp16", loss_scaling="dynamic")
CLIPPED = RunSpec("gpt", clip=0.1)
DROPOUT = ADAM.replace(dropout=0.1)
DECODER, EXPERTS, VISION, EDGES = (
    RunSpec(f"kernel_{name}") for name in ("decoder", "experts", "vision", "edges")
)

# Each fault's spec, the check of the suites that finds it, and the first link of `watch` that does.
IN_A_STEP = {
    "summed": (GPT, "gradients", "loss"),
    "averaged_twice": (GPT, "gradients", "loss"),
    "unscaled_twice": (SCALED, "gradients", "same-as"),
    "one_percent": (GPT, "gradients", "same-as"),
    "late_halving": (GPT, "gradients", "same-as"),
    "one_block": (GPT, "gradients", "same-as"),
    "last_only": (GPT, "gradients", "loss"),
    "first_lost": (GPT, "gradients", "loss"),
    "reused_layer": (AWKWARD, "gradients", "same-as"),
    "same_rows": (GPT, "gradients", "loop"),
    "whole_batch": (AWKWARD.replace(accumulation=3), "gradients", "same-as"),
    "padding_attended": (RunSpec("bert"), "gradients", "-same-as"),
    "equal_shares": (RunSpec("gpt2", accumulation=3, weighting="tokens"), "gradients", "loss"),
    "unclipped": (CLIPPED, "updates", "same-as"),
    "shard_norm": (CLIPPED, "updates", "same-as"),
    "clips_unasked": (ADAM, "updates", "same-as"),
    "untied": (GPT, "updates", "same-as"),
    "head_share_lost": (GPT, "gradients", "same-as"),
    "new_dropout": (DROPOUT.replace(recompute=True), "gradients", "backward"),
    "statistics_twice": (AWKWARD, "buffers", "same-as"),
    "block_detached": (GPT, "gradients", "same-as"),
    "dropout_off": (DROPOUT, "dropout", "-same-as"),
    "padding_row": (AWKWARD, "gradients", "same-as"),
    "default_beta1": (ADAM, "updates", "same-as"),
    "default_beta2": (ADAM, "updates", "same-as"),
    "default_eps": (ADAM, "updates", "same-as"),
    "no_decay": (ADAM, "updates", "same-as"),
    "default_momentum": (RunSpec("gpt", optimizer="momentum"), "updates", "same-as"),
    "one_group": (ADAM.replace(groups=True), "updates", "same-as"),
    "step_ahead": (ADAM, "updates", "same-as"),
    "left_out": (ADAM, "gradients", "same-as"),
    "unused_decays": (AWKWARD, "updates", "same-as"),
    "constant_rate": (SCHEDULED, "updates", "same-as"),
    "long_warmup": (SCHEDULED, "updates", "same-as"),
    "scale_stuck": (SCALED, "updates", ""),  # the script's scaler does as the script tells it
    "buffer_narrowed": (AWKWARD, "gradients", "same-as"),
    "weights_narrowed": (GPT, "gradients", "same-as"),
    "strides_ignored": (AWKWARD, "gradients", "-same-as"),
    "activations_narrowed": (GPT, "gradients", ""),  # two commands may differ in precision
    "norm_eps": (GPT, "gradients", "same-as"),
    **{
        name: (spec, "operators", "kernels")
        for spec, names in (
            (AWKWARD, "silu_backward embedding_padding strided_write_lost"),
            (ADAM, "gelu_backward norm_bias embedding_race"),
            (DECODER, "rsqrt_estimate attention_groups attention_diagonal"),
            (DECODER, "product_over_256 product_column"),
            (DECODER.replace(precision="bf16"), "narrow_sum"),
            (EXPERTS, "scatter_race softmax_backward"),
            (VISION, "strided_convolution grouped_convolution pooling_race"),
            (EDGES, "product_over_128 product_tail"),
        )
        for name in names.split()
    },
}
IN_A_RESUME = {
    "optimizer_lost": (ADAM, "load", "resume"),
    "nothing_loaded": (ADAM, "load", "-resume"),
    "frozen_lost": (AWKWARD, "load", "resume"),
    "position_lost": (ADAM, "load", "resume"),
    "random_state_lost": (DROPOUT, "same", "resume"),
    "stale_checkpoint": (ADAM, "load", "resume"),
}
NOT_TRIED = {
    "test_watch_links.py plants their like on two ranks": (
        "summed_over_replicas not_reduced same_shard rank_rate"
    ),
    "they break a promise to truestep, which a script does not make": (
        "all_zero race recompute_ignored serialization_ignored step_off_by_one too_much_loaded "
        "latest_loaded read_in_half old_state_kept masks"
    ),
    "they lie beyond the first steps and one resume": (
        "tenth_step evaluation save_steps save_draws overwrites ranks_apart text_order "
        "stale_export damage"
    ),
    "they show only in calls and runs that a suite makes for itself": "chance",
}


def train(bench, spec, fault, saves=False, resumes=False):
    """The script: the trainer of the target `cpu`, with the fault planted as the selftest does."""
    prepared = PreparedModel.prepare(bench.rank, bench.job(spec, fault), observed=True)
    note, first = bench.folder / "saved", 0
    with prepared.trainer() as trainer:
        if resumes:
            first = trainer.load(pickle.loads(note.read_bytes()), weights_only=False).position
        for index in range(first, 12):
            trainer.run([prepared.context.workload.batch(spec, index)], lambda loss: None)
            if saves and index == 1:
                (root := bench.folder / "checkpoints").mkdir()
                note.write_bytes(pickle.dumps(trainer.save(root, Progress(2, 2))))


def first_to_speak(links):
    """The first link with a finding. `-resume` and `-same-as` refuse to give a verdict."""
    found = [name for name, own in links.items() if own.verdict.findings or own.warnings.findings]
    refused = [f"-{name}" for name in COMPARISONS if name in links and links[name].unjudged]
    return next(iter(found + refused), "")


@pytest.mark.parametrize("name", IN_A_STEP)
def test_a_fault_in_a_step(tmp_path, name):
    (spec, check, link), bench = IN_A_STEP[name], Bench(tmp_path)
    calls = Logging((1,), (2,)) if check == "operators" else None
    trace = bench.train(spec, name, calls=calls, tape=check == "gradients" and spec.dropout > 0)
    assert bench.compare(check, trace).findings
    faulty, sound = (functools.partial(train, bench, spec, fault) for fault in (name, None))
    if link in ("kernels", "backward"):
        links = watch(tmp_path, faulty, steps=1)
    else:
        links = watch(tmp_path, faulty, same_as=sound, replayed=False)
    assert first_to_speak(links) == link


@pytest.mark.parametrize("name", IN_A_RESUME)
def test_a_fault_in_a_resume(tmp_path, name):
    (spec, check, link), bench = IN_A_RESUME[name], Bench(tmp_path)
    whole, other = bench.train(spec, name, steps=4, save=(2,)), spec.with_other_weights()
    resumed = bench.train(other, name, steps=2, resume=Resume.of(whole.checkpoint))
    if check == "load":
        state = whole.checkpoint.before.name
        verdict = bench.compare(check, resumed, whole, saved_state=state, weights_only=False)
    else:
        verdict = bench.compare(check, resumed, whole[2:], bit_exact=True)
    first = functools.partial(train, bench, spec, name, saves=True)
    second = functools.partial(train, bench, other, name, resumes=True)
    links = watch(tmp_path, first, resume=second, replayed=False)
    assert verdict.findings
    assert first_to_speak(links) == link


@pytest.mark.parametrize("spec", {row[0].label: row[0] for row in IN_A_STEP.values()}.values())
def test_without_a_fault_no_link_finds_anything(tmp_path, spec):
    sound = functools.partial(train, Bench(tmp_path), spec, None)
    assert first_to_speak(watch(tmp_path, sound, same_as=sound, replayed=False)) == ""


def test_every_fault_is_tried_or_has_a_reason():
    tried = {*IN_A_STEP, *IN_A_RESUME}
    reasons = {word for words in NOT_TRIED.values() for word in words.split()}
    assert {f.name for f in FAULTS if reasons.isdisjoint((f.name, f.kind))} == tried
