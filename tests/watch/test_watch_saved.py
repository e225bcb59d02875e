"""The link `saved`: files and averaged copies against the weights that were trained."""

import pytest
import saving_loops as loops
import torch
from forked_watch import outcome, record

from truestep.engine.checks.links.record import Script
from truestep.engine.checks.meaning.saved import judge_saved
from truestep.engine.views import RankRecord
from truestep.worker.reference import scripts_in

pytestmark = pytest.mark.filterwarnings("ignore")


def recorded(folder, train, *args, ranks=1, steps=3, **kwargs):
    train = loops.inside(folder, train, *args, **kwargs)
    (script,) = scripts_in(record(folder / "run", train, ranks, replayed=False, steps=steps))
    assert not script.why_not("saved")
    return script


def said(link):
    findings = (*link.verdict.findings, *link.warnings.findings)
    return " ".join(
        [link.summary, *link.verdict.notes, *(f"{f.tensor} {f.detail}" for f in findings)]
    )


def only(script, keep):
    """The script with a part of its records, as `guard` judges it."""
    ranks = [RankRecord(rank.process, keep(rank)) for rank in script.ranks.values()]
    return Script(ranks, 0, script.keep)


@pytest.mark.parametrize(
    ("loop", "right", "words"),
    [
        ("checkpoints", "", "9 files"),
        ("shards", "", "2 files"),
        ("two_files", "", "2 files"),
        ("another_form", "", "head.weight in another form"),
        ("tied", "", "2 files"),
        ("one_of_many_layers", "", "1 file"),
        ("grown", "", "1 file"),
        ("fused", "", "2 files"),
        ("second_fold", "", "1 file"),
        ("unchanged_and_let_go", "", "2 files"),
        ("evaluated_snapshot", "", "holds a snapshot"),
        ("in_a_thread", "", "holds a snapshot"),
        ("average_in_a_dict", "", "than an average could be"),
        ("replaced", "", "1 file"),
        ("each_model", "", "2 files"),
        ("adapter_alone", "", "1 file"),
        ("merged", "", "1 file"),
        ("initial", "saved:saves_initial", "model.pt holds the initial"),
        ("initial_too", "?saved:saves_initial", "export.pt"),
        ("twin", "saved:saves_untrained", "never trained"),
        ("built_anew", "saved:saves_untrained", "never trained"),
        ("older", "?saved:saves_older", "of step 1"),
        ("mixed", "saved:saves_mixed", "for head.weight"),
        ("not_finite", "saved:saves_changed", "NaN or infinity for head.bias"),
        ("one_redrawn", "saved:saves_changed", "for head.weight"),
        ("one_off", "?saved:saves_changed", "0.01 of their norm"),
        ("doubled", "saved:saves_changed", "1 of their norm"),
        ("swapped", "saved:saves_swapped", "body.3.weight as body.0.weight"),
        ("filtered", "saved:saves_too_little", "lacks body.3.weight"),
        ("filtered_export", "?saved:saves_too_little", "another file holds"),
        ("no_buffers", "?saved:saves_too_little", "running_mean"),
        ("empty", "saved:saves_nothing", "none of the trained"),
        ("placeholders", "saved:saves_placeholders", "empty tensors"),
        ("merged_without_scale", "saved:merged_wrongly", "×0.5"),
        ("unloaded", "saved:saves_too_little", "lacks body.0.up.weight"),
        ("merged_into_tied", "saved:merged_into_tied", "body.3 shares"),
        ("tied_by_config", "?saved:tied_by_config", "ties head.weight to table.weight"),
        ("not_merged", "saved:not_merged", "body.0.base.weight"),
    ],
)
def test_a_file_is_judged_from_its_own_record(tmp_path, loop, right, words):
    script = recorded(tmp_path, getattr(loops, loop), steps=5)
    link = judge_saved(only(script, lambda rank: [(own, {}) for own in rank.saves]))
    assert outcome({"saved": link}) == right, said(link)
    assert words in said(link)
    assert outcome({"saved": judge_saved(script)}) == right


@pytest.mark.parametrize("loop", [loops.only_the_optimizer, loops.frozen_teacher])
def test_without_weights_in_a_file_or_an_average_the_link_does_not_apply(tmp_path, loop):
    assert not judge_saved(recorded(tmp_path, loop)).applies


@pytest.mark.parametrize(
    ("loop", "options", "right"),
    [
        (loops.average, {}, ""),
        (loops.average, {"decay": lambda step: (1 + step) / (10 + step)}, ""),
        (loops.average, {"decay": lambda step: (100 + step) / 2000}, ""),
        (loops.average, {"decay": lambda _: 0.0, "every": 2}, ""),
        (loops.torchs_average, {}, ""),
        (loops.shadows, {"decay": 0.999}, ""),
        (loops.shadows, {"decay": 0.001}, "?saved:average_too_quick"),
        (loops.average, {"decay": lambda _: 0.01}, "?saved:average_too_quick"),
        (loops.average, {"buffers": False}, "?saved:average_without_buffers"),
        (loops.average, {"leave": 1}, "?saved:average_in_part"),
        (
            loops.average,
            {"dtype": torch.bfloat16, "decay": lambda _: 0.999},
            "?saved:average_stuck",
        ),
    ],
)
def test_an_average_is_held_to_its_blend(tmp_path, loop, options, right):
    link = judge_saved(recorded(tmp_path, loop, **options))
    assert outcome({"saved": link}) == right, said(link)
    assert "1 average" in link.summary


@pytest.mark.parametrize(
    ("options", "right"), [({"until": 3}, "?saved:average_stopped"), ({}, ""), ({"every": 4}, "")]
)
def test_an_average_that_stops_is_found_from_an_earlier_look(tmp_path, options, right):
    script = recorded(tmp_path, loops.average, steps=7, **options)
    first, second = (
        only(script, lambda rank, steps=steps: [rank.openings[n] for n in steps])
        for steps in ((0, 1, 2), (5, 6, 7))
    )
    second.ranks[0].earlier = first.ranks[0]
    assert outcome({"saved": judge_saved(second)}) == right


@pytest.mark.parametrize(("is_stale", "right"), [(False, ""), (True, "saved:saves_initial")])
def test_each_rank_judges_its_shard_of_a_distributed_checkpoint(tmp_path, is_stale, right):
    link = judge_saved(recorded(tmp_path, loops.sharded, is_stale, ranks=2))
    assert (outcome({"saved": link}), link.summary) == (right, "1 file")
