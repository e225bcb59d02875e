"""`truestep watch` on weights that are split: tensor parallelism, the first FSDP and pipelines."""

import functools

import pytest
from forked_watch import outcome, watch
from split_loops import first_fsdp, pipeline, tensor_parallel

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


def watched(folder, loop, flags, ranks, **more):
    return watch(folder, functools.partial(loop, *flags.split()), ranks, steps=2, **more)


@pytest.mark.parametrize(
    ("flags", "ranks", "right"),
    [
        ("uneven", 2, ""),
        ("sequence clip SGD", 2, ""),
        ("loss_parallel", 2, ""),
        ("sequence fsdp2 clip", 4, ""),
        ("uneven fsdp2 same_rows", 4, "replicas:same_rows"),
        ("ddp", 4, ""),
        ("sequence by_hand", 4, ""),
        ("stale", 2, "combine:stale"),
        ("spoilt", 2, "combine:unexplained"),
        ("loss_parallel undivided", 2, "loss:weights_sum"),
        ("unreduced_norm", 2, "?combine:unreduced ~replicas"),
    ],
)
def test_tensor_parallelism(tmp_path, flags, ranks, right):
    assert outcome(watched(tmp_path, tensor_parallel, flags, ranks)) == right


@pytest.mark.parametrize("flags", ["sequence rate_on_one_rank", "own_rows"])
def test_a_teams_replicated_weights_part(tmp_path, flags):
    assert "replicas:unlike_rank_0" in outcome(watched(tmp_path, tensor_parallel, flags, 2))


@pytest.mark.parametrize(
    ("flags", "ranks", "right"),
    [
        ("nested clip no_sync", 2, ""),
        ("originals frozen bf16 clip SHARD_GRAD_OP no_sync", 2, ""),
        ("originals nested fp16 clip", 2, ""),
        ("HYBRID_SHARD", 4, ""),
        ("detached", 2, "backward:cut_off"),
        ("head_only", 2, ""),
        ("originals stale", 2, "combine:stale"),
        ("bf16 undivided", 2, "loss:weights_sum"),
        ("clip_each_shard", 2, "combine:clipped_early"),
        ("same_rows", 2, "replicas:same_rows"),
        ("NO_SHARD originals rate_on_one_rank", 2, "replicas:unlike_rank_0"),
    ],
)
def test_the_first_fsdp(tmp_path, flags, ranks, right):
    assert outcome(watched(tmp_path, first_fsdp, flags, ranks)) == right


def test_the_first_fsdps_weights_keep_their_names(tmp_path):
    findings = watched(tmp_path, first_fsdp, "nested stale", 2)["combine"].verdict.findings
    names = {f"{layer}.{kind}" for layer in "0124" for kind in ("weight", "bias")}
    assert {finding.tensor for finding in findings} == names


@pytest.mark.parametrize(
    ("flags", "ranks", "right"),
    [
        ("ScheduleGPipe dropout", 2, ""),
        ("Schedule1F1B unscaled divided", 2, ""),
        ("ScheduleInterleaved1F1B", 2, ""),
        ("Schedule1F1B fsdp2", 4, ""),
        ("ScheduleGPipe ddp", 4, ""),
        ("ScheduleInterleavedZeroBubble", 2, "~combine"),
        ("ScheduleGPipe clip_each_stage", 2, "?combine:clipped_early"),
        ("ScheduleGPipe unscaled", 2, "loss:weights_sum"),
        ("Schedule1F1B divided", 2, "loss:weights_sum"),
        ("Schedule1F1B stale", 2, "combine:stale"),
        ("Schedule1F1B one_unscaled", 2, "combine:stray_factor"),
        ("ScheduleGPipe misdelivered", 2, "combine:unexplained"),
    ],
)
def test_pipelines(tmp_path, flags, ranks, right):
    assert outcome(watched(tmp_path, pipeline, flags, ranks)) == right


@pytest.mark.parametrize(("flags", "right"), [("", ""), ("undivided", "same-as:over_limit")])
def test_tensor_parallelism_against_whole_weights(tmp_path, flags, right):
    def whole():
        tensor_parallel("SGD", *flags.split())

    links = watched(tmp_path, tensor_parallel, "sequence SGD", 2, same_as=whole, other_ranks=1)
    assert outcome(links) == right


@pytest.mark.parametrize(("flag", "right"), [("", ""), ("other_rate", "same-as:other_setting")])
def test_two_schedules_of_a_pipeline(tmp_path, flag, right):
    other = functools.partial(pipeline, "Schedule1F1B", flag)
    assert outcome(watched(tmp_path, pipeline, "ScheduleGPipe", 2, same_as=other)) == right
