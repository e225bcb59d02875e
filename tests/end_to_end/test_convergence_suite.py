"""The convergence suite passes healthy runs, fails planted faults, and shows how it goes."""

import contextlib
import json
import os
import pty
import random
import re
import struct
import subprocess
import sys

import pytest
from driving import SUITES, environment, run_suites

from truestep import SetupError
from truestep.protocol.feed import CurvePoint, Feed, announce
from truestep.runs.judging.progress import WandbLog
from truestep.workloads.corpus import Corpus

SUITE = SUITES / "truestep_suites" / "test_convergence.py"
FULL = ("--truestep-plugin=testbed.long_runs", "--truestep-level=full")


def offline(folder):
    own = {f"WANDB_{kind}_DIR": str(folder / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **own}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("convergence")


@pytest.fixture(scope="module")
def run(folder):
    """Every configuration in fp32 on a user's corpus, and a second target on random ids."""
    book = Corpus.default()
    high = (tuple(65_535 - token for token in part) for part in (book.train, book.validation))
    Corpus(*high).write(folder / "my text")
    noise = random.Random(0)
    Corpus(*(tuple(noise.choices(range(50), k=k)) for k in (50_000, 500))).write(folder / "noise")
    options = ["long_run.corpus=my text", "bare.corpus=noise", "wandb=trial"]
    return run_suites(
        folder,
        *(*FULL, "--target=long_run", "--target=bare", "-k", "fp32 and not (bare and unit)"),
        *(f"--target-option={option}" for option in options),
        paths=[SUITE],
        env=environment(folder, **offline(folder), TESTBED_FREED=str(folder / "freed")),
    )


@pytest.mark.parametrize("name", ["jittery-gpt_text", "healthy-gpt_unit_text"])
@pytest.mark.slow
def test_a_healthy_run_falls_inside_a_narrow_band(run, name):
    case = run.case(f"long_run:{name}-fp32-adamw-cosine-groups")
    assert case["outcome"] == "passed", case["reason"]
    for curve, count in (("train", 50), ("validation", 8)):
        labels = (f"CPU {curve}, low", curve, f"CPU {curve}, high")
        low, own, high = ([loss for _, loss in case["curves"][label]] for label in labels)
        assert len(own) == count
        assert all(a <= b <= c < a + 0.01 for a, b, c in zip(low, own, high, strict=True))
        assert own[-1] < own[0] - 0.3
    assert "different ids up to 65503" in run.output


@pytest.mark.parametrize(
    ("fault", "step", "says"),
    [
        ("stuck_rate", 4, "train loss leaves the CPU's band"),
        ("rate_one_percent", None, "train loss leaves the CPU's band"),
        ("frozen", 4, "likely cause: the model does not learn"),
        ("optimizer_lost", 80, "likely cause: the resume after step 75 lost something"),
        ("position_lost", 76, "likely cause: the resume after step 75 lost something"),
        ("schedule_lost", 80, "likely cause: the resume after step 75 lost something"),
        ("stale_evaluation", 50, "likely cause: training stays in its band"),
        ("diverges", 152, "train loss is NaN or infinite"),
    ],
)
@pytest.mark.slow
def test_the_fault_is_caught_where_it_begins(run, fault, step, says):
    case = run.case(f"long_run:{fault}-")
    assert case["outcome"] == "failed", case["reason"]
    assert says in case["reason"]
    assert step in (None, case["findings"][0]["step"])
    assert "CPU train, high" in case["curves"]


@pytest.mark.slow
def test_the_device_is_freed_after_an_error(run, folder):
    case = run.case("long_run:raises-")
    assert (case["outcome"], "the device fell over" in case["reason"]) == ("error", True)
    assert (folder / "freed").read_text() == "31"


@pytest.mark.slow
def test_a_text_that_teaches_nothing_is_no_pass(run):
    case = run.case("bare:default-gpt_text")
    assert case["outcome"] == "unsupported"
    assert "this text or these settings teach too little" in case["reason"]


@pytest.mark.slow
def test_a_log_has_no_bar(run):
    assert not re.search(r"[\x1b\r]|step/s", run.output)


def read_wandb(file):
    """An offline run is a LevelDB log: blocks of 32 KiB, with records cut into parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


@pytest.fixture(scope="module")
def wandb_runs(run, folder):
    """Each configuration's records."""
    logs = [list(read_wandb(f)) for f in folder.glob(".truestep/wandb/offline-run-*/*.wandb")]
    return {
        record.run.display_name.partition("-")[0]: log
        for log in logs
        for record in log
        if record.HasField("run")
    }


@pytest.mark.slow
def test_wandb_gets_every_loss(run, wandb_runs):
    records, logged = wandb_runs["long_run:healthy"], {}
    (started,) = [record.run for record in records if record.HasField("run")]
    assert started.project == "trial"
    assert started.display_name.startswith("long_run:healthy-gpt_unit_text-fp32")
    for record in records:
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        for key, value in row.items():
            logged.setdefault(key, []).append([row["_step"], value])
    assert [step for step, _ in logged["train/loss"]] == list(range(1, 201))
    assert logged["validation/loss"] == run.case("long_run:healthy-")["curves"]["validation"]


@pytest.mark.parametrize(("name", "code"), [("healthy", 0), ("frozen", 1), ("raises", 1)])
@pytest.mark.slow
def test_wandb_is_told_how_the_case_ended(wandb_runs, name, code):
    records = wandb_runs[f"long_run:{name}"]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [code]


def test_wandb_must_be_installed(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SetupError, match="run `pip install wandb`, or leave the option out"):
        WandbLog("trial", "a run", {}, tmp_path)


@pytest.mark.slow
def test_a_bare_target_runs_what_it_can_with_a_bar_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    words = [SUITE, *FULL, "--target=bare", "-k", "gpt_text", "--truestep-json=results.json"]
    words.append("--target-option=profile=profiles")
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *words],
        cwd=tmp_path,
        env=environment(tmp_path, TERM="xterm"),
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            shown += more
    assert process.wait() == 0, shown.decode()
    bars = re.findall(r"\x1b7\x1b\[B\r(.*?)\x1b\[K\x1b8", shown.decode())
    assert any(re.match(r"bare:default: +\d+%\|.*\| \d+/200 .*train \d", bar) for bar in bars)
    assert any(bar.startswith("CPU, twin") for bar in bars)
    assert bars[-1] == ""
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert "cosine" not in case["id"]
    assert set(case["curves"]) == {"train", "CPU train, low", "CPU train, high"}
    assert b"bare:default offers no evaluation, so it has no validation curve" in shown
    (profile,) = tmp_path.glob("profiles/bare.default-*/rank0.trace.json")
    assert "aten::" in profile.read_text()


def test_a_point_waits_for_every_rank_and_for_the_end_of_its_line(tmp_path):
    feed = Feed(tmp_path)
    announce(tmp_path, CurvePoint("train", 1, 2.0), rank=0, ranks=2)
    (tmp_path / "1.jsonl").write_text('["train", 1, 4')
    assert feed.news() == []
    with (tmp_path / "1.jsonl").open("a") as file:
        file.write(".0, 2]\n")
    assert (feed.news(), feed.news()) == ([CurvePoint("train", 1, 3.0)], [])
