"""The links on records that never touch a file, and the checks that they share with the suites."""

import functools
import re
import sys
import types

import pytest
import torch
from driving import ROOT
from forked_watch import outcome, record, watch
from torch import nn

from truestep.capture.script.journal import Journal, unseen
from truestep.capture.tape.samples import StoredCalls
from truestep.engine.checks.links.record import Script
from truestep.engine.checks.script import verdict_on
from truestep.engine.views import RankRecord
from truestep.protocol.watched import Process

pytestmark = pytest.mark.filterwarnings("ignore")


def train(between_steps=lambda parts: None, steps=3, clears=True, scale=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2))
    parts = types.SimpleNamespace(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    parts.scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
    for _ in range(steps):
        with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
            output = model(torch.randn(6, 5))
        parts.scaler.scale(output.float().square().mean()).backward()
        parts.scaler.step(parts.optimizer)
        parts.scaler.update()
        if clears:
            model.zero_grad(set_to_none=False)
        between_steps(parts)
    return model.state_dict(), parts.optimizer.state_dict()["state"], torch.get_rng_state()


def judged_from_memory(file, clears):
    """Train under the recorder, and run the links in this very process after each step."""
    records, logs, opened, outcomes = [], [], [], []
    Journal.write = lambda journal, name, *written: records.append(written)
    StoredCalls.write = lambda log, stem: logs.append((len(logs) + 1, stem.name, lambda: log))
    sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
    torch.set_num_threads(2)

    def judge(parts):
        rank = RankRecord(Process("", "", 0), records)
        rank.logs = logs
        opened.clear()
        with unseen():
            outcomes.append(outcome(verdict_on([Script([rank], 3, print)]).links))
        # Python imports as it goes, and the recorder's thread reads its heartbeat.
        assert not [name for name in opened if not re.search(r"\.pyc?\b|heartbeat", name)]
        assert torch.get_num_threads() == 2

    torch.save((train(judge, clears=clears), outcomes), file)


@pytest.mark.parametrize(("clears", "found"), [(True, ""), (False, "combine:stale")])
def test_judging_between_steps_leaves_the_training_bit_identical(tmp_path, clears, found):
    file = tmp_path / "result"
    record(tmp_path / "record", functools.partial(judged_from_memory, file, clears), steps=9)
    judged, outcomes = torch.load(file)
    with torch.random.fork_rng():
        torch.testing.assert_close(judged, train(clears=clears), rtol=0, atol=0)
    # This host hands over no tapes.
    assert outcomes == ["", found, found]


def test_no_check_opens_a_file_or_sets_what_belongs_to_the_process():
    """The import contracts cannot see what torch and Python's builtins offer."""
    calls = r"(?<![\w.])open\(|\.(read|write|glob)\w*\(|torch\.(save|load|manual_seed|set_\w+)\("
    files = (ROOT / "harness/truestep/engine/checks").rglob("*.py")
    lines = [line for file in files for line in file.read_text().splitlines()]
    # What is left is in the text of the programs that repeat a wrong call.
    left = sorted(line.partition(" =")[0] for line in lines if re.search(calls, line))
    assert left == ["inputs, right", "weights, others, right"]


def test_a_frozen_weight_that_momentum_still_moves_is_a_warning(tmp_path):
    def freeze(parts):
        parts.model[0].weight.requires_grad_(False)

    links = watch(tmp_path, functools.partial(train, freeze), replayed=False)
    assert outcome({"update": links["update"]}) == "?update:frozen_moved"
    assert [finding.tensor for finding in links["update"].warnings.findings] == ["0.weight"]


def test_a_frozen_weight_that_stands_still_is_not(tmp_path):
    def freeze(parts):
        parts.model[0].weight.requires_grad_(False).grad = None

    update = watch(tmp_path, functools.partial(train, freeze), replayed=False)["update"]
    assert outcome({"update": update}) == ""


@pytest.mark.parametrize(("is_rebuilt", "right"), [(False, ""), (True, "?update:other_number")])
def test_a_loss_scale_must_fall_after_an_overflow(tmp_path, is_rebuilt, right):
    turns = iter(range(99))

    def rebuild(parts):
        if is_rebuilt and next(turns) < 2:
            parts.scaler = torch.amp.GradScaler("cpu", 2.0**22)

    script = functools.partial(train, rebuild, steps=30, scale=2.0**22)
    assert outcome({"update": watch(tmp_path, script, replayed=False)["update"]}) == right
