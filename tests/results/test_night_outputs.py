"""A night's outputs survive a full disk and a hang-up, and hold no control character."""

import errno
import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import unicodedata
from pathlib import Path

import psutil
import pytest
from driving import environment
from nights import benchmark, case, failure, record, run, store, target

from truestep.cli import main
from truestep.results.nightly.passes import Passes

OUTPUTS = {"truestep-json": "n.json", "html": "n.html", "markdown": "n.md", "junit-xml": "n.xml"}
RAW = "a\x1b[2J\x07\r\x9b\u202e\u2066z"
SHOWN = r"a\x1b[2J\x07\r\x9b\u202e\u2066z"


@pytest.fixture
def night(tmp_path, monkeypatch):
    """Run a night whose one pass gives these results."""
    monkeypatch.chdir(tmp_path)

    def play(results, *words):
        monkeypatch.setattr(Passes, "_pytest", lambda *_: (0, record(results)))
        files = [f"--{flag}={name}" for flag, name in OUTPUTS.items()]
        return main(["nightly", "--history=history", "--benchmark-skip", *files, *words])

    return play


@pytest.mark.parametrize(("outcome", "status"), [("passed", 3), ("failed", 1)])
@pytest.mark.parametrize("full", [*OUTPUTS.values(), "nights"])
def test_a_full_disk_for_one_output_costs_no_other(
    night, monkeypatch, capsys, full, outcome, status
):
    rename = Path.replace

    def replace(draft, path):
        if full in path.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    assert night(run(case(outcome=outcome))) == status
    out, err = capsys.readouterr()
    assert f"(1 {outcome})" in out
    assert "No space left on device" in out + err
    assert ("report: n.html" in out) == (full != "n.html")
    assert {path.name for path in Path().glob("n.*")} == set(OUTPUTS.values()) - {full}
    assert len(list(Path("history/nights").iterdir())) == (full != "nights")


def test_the_report_has_a_job_that_ended_during_the_night(night, monkeypatch):
    other = run(failure(on="sim"), targets=[target("sim")], job={"name": "theirs"})
    monkeypatch.setattr(Passes, "measure_again", lambda *_: store(Path("history"), other))
    assert night(run(case()), "--job=ours") == 0
    assert "1 other job needs attention</h1>" in Path("n.html").read_text()


def assert_is_inert(text):
    hidden = {c for c in text if unicodedata.category(c) in ("Cc", "Cf")}
    assert hidden <= {"\n", "\t"}
    assert SHOWN in text.replace("\\\\", "\\").replace("\\[", "[")


def test_no_form_holds_a_raw_control_character(night, capsys):
    place = dict.fromkeys(("backend", "machine", "description"), RAW)

    def results(speed, sdk, *cases):
        npu = target(RAW, sdk, hardware=False, notes=[RAW], **place)
        timed = benchmark(speed, f"t::{RAW}", RAW, sweep={"axis": RAW, "value": RAW})
        return run(timed, *cases, targets=[npu], level=RAW, job={"only": "conformance"})

    old = results(100, "1", case(f"f::{RAW}\nforged", on=RAW))
    new = results(
        80, RAW, failure(f"f::{RAW}\nforged", RAW, RAW), case("e", "error", RAW, reason=RAW)
    )
    store(Path("history"), {**new, "job": {"name": RAW}}, *[old] * 6, *[new] * 4)
    Path(f"history/nights/0{RAW}.json").write_text("{")
    Path("old.json").write_text(json.dumps(old))
    for act in (
        lambda: night(new),
        lambda: main(["accept", "--history=history", "nothing"]),
        lambda: main(["accept", "--history=history"]),
        lambda: main(["compare", "old.json", "n.json"]),
    ):
        act()
        said = "".join(capsys.readouterr())
        assert_is_inert(said)
        assert "\nforged" not in said
    for name in ("n.html", "n.md", "n.xml"):
        assert_is_inert(Path(name).read_bytes().decode())
    data = Path("n.html").read_text().partition('type="application/json">')[2].partition("<")[0]
    assert_is_inert(json.dumps(json.loads(data), ensure_ascii=False))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["signal", "terminal"])
def test_a_hang_up_keeps_the_night_and_leaves_no_process(tmp_path, ending):
    words = ["nightly", "--truestep-plugin=testbed.paced", "--target=paced", "-n0", "-v"]
    env = environment(cold=True, PACE="0.2", PACED_SDK="1.0", PYTHONUNBUFFERED="1")
    reader, terminal = pty.openpty()

    def log_in():
        os.setsid()
        fcntl.ioctl(terminal, termios.TIOCSCTTY)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = [sys.executable, "-m", "truestep", *words, "-k", "loss_match and fp32"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, preexec_fn=log_in, **streams) as night:
        os.close(terminal)
        with os.fdopen(reader, "rb") as screen:
            next(line for line in screen if b"PASSED" in line)
            family = psutil.Process(night.pid).children(recursive=True)
            if ending == "signal":
                night.send_signal(signal.SIGHUP)
                next(line for line in screen if line.startswith(b"report: "))
                night.wait()
    assert night.returncode == 3
    assert len(family) > 1
    assert not list(filter(is_alive, family))
    (kept,) = (json.loads(f.read_text()) for f in tmp_path.glob("truestep-history/nights/*"))
    assert kept["problems"] == ["the night was stopped by SIGHUP"]
    assert "passed" in [case["outcome"] for case in kept["cases"]]
    assert "stopped by SIGHUP" in (tmp_path / "truestep-history/report.html").read_text()
