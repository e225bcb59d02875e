"""The link `settings`, and what it shows of a job."""

import functools

import msgspec
import pytest
import setting_loops
import torch
from forked_watch import outcome, watch
from torch.optim import lr_scheduler

from truestep.capture.settings.courses import copy_of, run_ahead
from truestep.findings.training import RateCurve, Training, WeightKind
from truestep.results.report.digest import Digest
from truestep.results.report.html import render
from truestep.results.storage.records import CaseRecord, RunRecord, TargetRecord, now

pytestmark = pytest.mark.filterwarnings("ignore")


def settings_of(folder, flags):
    train = getattr(setting_loops, flags, functools.partial(setting_loops.train, *flags.split()))
    return watch(folder, train, replayed=False)["settings"]


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("flags", "right", "words"),
    [
        ("notes logs_norm grown frozen new_padding", "", "warms up to 0.01 after 9 updates"),
        ("generator", "settings:clips_nothing", "is given no weights"),
        ("micro", "?settings:schedule_pace", "once for each micro-batch"),
        ("never", "", "was not stepped in 3 updates"),
        ("rebuilt", "?settings:schedule_astray", "never steps"),
        ("epochs_long", "?settings:schedule_ends_early", "after 10 of at least 100"),
        ("misspelt", "?settings:option_unread", "'weight_decay' is 0.01"),
        ("grown frozen new_tokens", "?settings:new_rows_frozen", "rows 8 to 11"),
        *slow(
            ("library generator", "settings:clips_nothing", "is given no weights"),
            ("before", "settings:clips_nothing", "before the backward pass"),
            ("after", "settings:clips_nothing", "after the optimizer's step"),
            ("of_a_copy", "?settings:clips_nothing", "have no gradient"),
            ("twice", "?settings:schedule_pace", "2 times for each update, from"),
            ("by_rank", "?settings:schedule_ends_early", "after 50 of at least 100"),
            ("by_rank doubled", "", "stepped 2 times for each update"),
            ("constant", "?settings:schedule_overwritten", "a constant 0.01"),
            ("second", "?settings:schedule_overwritten", "by the schedule LambdaLR"),
            ("decays", "?settings:schedule_ends_early", "next to no rate"),
            ("attribute", "?settings:option_unread", "attribute 'lr'"),
            ("long_warmup", "", "warms up to 0.01 after 19,999 updates"),
            ("restarts library", "", "would then rise again"),
            ("cycles", "", "would then rise again"),
            ("one_cycle", "", "after 29 updates"),
            ("in_sequence", "", "falls to 0 after 100 updates"),
            ("plateau grown new_tokens", "", "rate is 0.01 so far"),
            ("stacks grown loaded frozen new_tokens", "", "after 400 updates"),
            ("sweep", "", "at least 10 updates"),
            ("two_optimizers", "", "at least 10 updates"),
            ("ends_itself", "", "falls to 0 after 10 updates"),
        ),
    ],
)
def test_a_setting(tmp_path, flags, right, words):
    link = settings_of(tmp_path, flags)
    assert outcome({"settings": link}) == right
    findings = [*link.verdict.findings, *link.warnings.findings]
    said = [f"{f.tensor} {f.detail}" for f in findings] or link.trains[0].lines
    assert words in "\n".join(said)


def test_it_shows_what_is_trained(tmp_path):
    (training,) = settings_of(tmp_path, "frozen").trains
    assert training.lines[0].startswith("28 of 60 weights (46.7%): 1.weight")
    assert training.lines[1] == "not trained: 0.weight"
    assert training.lines[2].endswith("4 of 4 tensors, with 3 biases and norms among them")
    assert training.weights[:2] == (WeightKind("0.weight", frozen=32), WeightKind("1.weight", 16))
    (curve,) = training.rates
    assert (curve.points[9], curve.points[-1], curve.planned) == ((9, 0.01), (100, 0), 100)


def test_running_ahead_leaves_the_real_schedule_alone():
    rate = torch.tensor(0.5)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 300_000)
    before = repr(schedule.state_dict()), repr(optimizer.state_dict())
    course = run_ahead(copy_of(schedule))
    assert course.points[course.low][0] == 300_000
    assert (repr(schedule.state_dict()), repr(optimizer.state_dict())) == before


def test_the_page_draws_it_and_keeps_names_as_text():
    curve = RateCurve("a rate", "updates", ((0, 0.0), (10, 0.5), (40, 0.25)), planned=20)
    training = Training(("all <b>3</b> weights",), (WeightKind("<script>w", 1, 0, 3),), (curve,))
    case = CaseRecord(id="watch::settings", target="watch", outcome="passed", trains=(training,))
    target = TargetRecord(name="watch", versions={})
    run = RunRecord(started=now(), targets=[target], cases=[case])
    page = render(Digest.of_run(msgspec.json.decode(msgspec.json.encode(run), type=RunRecord)))
    assert '<polyline points="0.00,100.00 25.00,0.00 100.00,50.00"/>' in page
    assert 'd="M50.00 0v100"' in page
    assert 'title="3 not trained" style="width: 75.00%"' in page
    assert "&lt;script&gt;w" in page
    assert "<b>3</b>" not in page
