"""The targets of a watched script's loss: each fault beside its healthy twins."""

import functools

import pytest
import target_loops as loops
import torch
from forked_watch import outcome, record

from truestep.engine.checks.meaning.targets import judge_targets
from truestep.worker.reference import scripts_in

FORMS = ("smoothed", "gather", "rewards", "picked", "chunks", "fused")
CASES = [
    *((("shifted", 1, form), "") for form in FORMS),
    *((("shifted", 2, form), "misaligned") for form in FORMS),
    (("shifted", -1, "gather"), "?misaligned"),
    (("in_columns", 1), ""),
    (("in_columns", 2), "misaligned"),
    (("skips_beside_another_term",), "?misaligned"),
    (("with_a_further_head",), ""),
    (("after_a_prefix",), ""),
    (("classifies",), ""),
    (("masked_model",), ""),
    *((("with_padding", twin), "") for twin in ("none", "pads_with_end", "inverse_mask")),
    (("with_padding", "none", False), ""),
    (("with_padding", "padding"), "?counts_padding"),
    (("with_padding", "padding", False), "?counts_padding"),
    (("with_padding", "no_end"), "?never_ends"),
    (("translates", False), ""),
    (("translates", True), "?counts_padding"),
    (("squashed", "log_softmax", "softmax"), ""),
    (("squashed", "softmax", "softmax"), "squashed_twice"),
    (("squashed", "sigmoid", "sigmoid"), "squashed_twice"),
    (("squashed", "sigmoid", "softmax"), "?squashed_twice"),
    *((("paired", form), "?rows_crossed") for form in ("mse", "by_hand", "weights")),
    *((("paired", form), "") for form in ("right", "ranking", "transport", "kernel")),
    (("rewarded", (0, 2)), ""),
    (("within_its_margin",), "?trains_on_nothing"),
]


def judged(folder, name, *args, **settings):
    train = functools.partial(loops.train, getattr(loops, name), *args)
    (script,) = scripts_in(record(folder / "run", train, replayed="fused" in args, **settings))
    assert not script.why_not("objective")
    return judge_targets(script)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("loop", "expected"), CASES, ids=lambda own: str(own).replace("'", ""))
def test_a_loss_gets_its_verdict(tmp_path, loop, expected):
    link = judged(tmp_path, *loop)
    assert link.verdict.judged
    assert outcome({"objective": link}).replace("objective:", "") == expected


@pytest.mark.parametrize(
    ("loop", "cause"),
    [(("with_padding", "nothing"), "labels_ignored"), (("rewarded", range(5)), "weights_zero")],
)
def test_training_on_nothing_fails_and_says_why(tmp_path, loop, cause):
    (finding,) = judged(tmp_path, *loop).verdict.findings
    assert (finding.kind, finding.cause) == ("trains_on_nothing", cause)
    assert "target_loops.py:" in finding.line


def test_one_step_on_nothing_is_only_stated(tmp_path):
    link = judged(tmp_path, "rewarded", range(5), steps=1)
    assert not outcome({"objective": link})
    assert "every gradient is zero in 1 of 1 step" in link.verdict.notes


def test_a_row_has_positions_and_no_tokens(tmp_path):
    link = judged(tmp_path, "with_padding", "none")
    row = link.verdict.row
    assert (row.marks, row.shift, row.inputs, row.targets) == ("##$.________", 1, (), ())
    assert "58% of the positions have a target, which is the next token" in link.verdict.notes


def test_a_row_has_its_tokens_when_they_are_asked_for(tmp_path):
    row = judged(tmp_path, "with_padding", "none", shows_tokens=True).verdict.row
    assert row.targets == (*row.inputs[1:3], loops.END, *[-1] * 9)


def without_backward(calls_model, searches):
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(3, 4))  # as to check the shapes
    for _ in range(5):
        loss = model(torch.randn(3, 4)).sum() if calls_model else None
        if searches:
            model.weight.data -= 0.01 * loss.detach() * torch.randn(2, 4)
        optimizer.step()


@pytest.mark.parametrize(
    ("calls_model", "searches", "causes"),
    [(True, False, ["no_backward"]), (False, False, []), (True, True, [])],
    ids=["forgotten", "winds_forward", "needs_no_gradient"],
)
def test_a_loop_that_never_calls_backward_fails(tmp_path, calls_model, searches, causes):
    train = functools.partial(without_backward, calls_model, searches)
    (script,) = scripts_in(record(tmp_path / "run", train, replayed=False))
    assert [finding.cause for finding in judge_targets(script).verdict.findings] == causes
