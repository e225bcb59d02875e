"""Waits say what they are for, errors lead with their cause, and no text steers the terminal."""

import errno
import io
import json
import os
import pty
import signal
import sys
import threading

import psutil
import pytest
from driving import SUITES, command, environment, heed_signals, run_suites

from truestep.errors import WorkerError
from truestep.runs.planning.leases import DevicePool
from truestep.runs.running import space
from truestep.runs.running.logs import place
from truestep.runs.running.screen import Screen
from truestep.runs.running.waits import Wait
from truestep.worker.activity import activity
from truestep.worker.rank import Rank

PLUGIN = """
from truestep import Config, Target, hookimpl

@hookimpl
def truestep_targets():
    names = ("raises", "full", "waits")
    configs = tuple(Config(n, from_stack=("gradients",), notes=("\\x1b]0;x\\x07",)) for n in names)
    return [Target("mine", "clear \\x1b[2J", "my_trainer:Mine", configs)]
"""
TRAINER = """
import dataclasses, errno, os, pathlib, time, torch
from testbed.faults import Faulty

class Mine(Faulty):
    def __init__(self, model, spec, context):
        if spec.workload == "probe":
            print("chatter\\n" * 40)
            if context.config == "raises":
                torch.nn.Linear(2, 2)(torch.ones(3))
            if context.config == "full":
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), str(context.scratch))
            here = pathlib.Path(os.environ["HERE"])
            (here / "waiting").touch()
            with context.doing("flashing \\x1b[2J the card"):
                while not (here / "go").exists():
                    time.sleep(0.1)
        super().__init__(model, spec, dataclasses.replace(context, config="none"))
"""
MINE = ("--truestep-plugin=my_plugin", "-k", "test_gradients and (probe or gpt-fp32)")


def with_plugin(folder):
    (folder / "my_plugin.py").write_text(PLUGIN)
    (folder / "my_trainer.py").write_text(TRAINER)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = with_plugin(tmp_path_factory.mktemp("says"))
    return run_suites(folder, *MINE, "--target=mine:raises", "--target=mine:full")


def test_an_error_leads_with_the_exception_and_the_users_line(run):
    lines = run.case("raises-probe")["reason"].splitlines()
    assert "raised RuntimeError: mat1 and mat2 shapes" in lines[0]
    assert lines[1:3] == [
        '  at "my_trainer.py", line 10, in __init__',
        "    torch.nn.Linear(2, 2)(torch.ones(3))",
    ]
    assert lines[-1] == "  | chatter"
    assert len(lines) < 15


def test_a_workers_full_folder_is_not_the_targets_fault(run):
    reason = run.case("full-probe")["reason"]
    assert reason.startswith("the work folder ")
    assert "is full (Disk quota exceeded)" in reason


def test_a_plugins_text_is_spelt_out(run, tmp_path):
    listing = command(with_plugin(tmp_path), "truestep", "targets", "--no-probe", MINE[0])
    assert "clear \\x1b[2J" in listing.output
    assert "\\x1b]0;x\\x07" in run.output
    refusal = command(tmp_path, "truestep", "run", "--known-failures=\x1b[2J\x9b.toml")
    assert "\\x1b[2J\\x9b.toml cannot be read" in refusal.output
    assert not set("\x1b\x07\x9b") & set(listing.output + run.output + refusal.output)


def test_only_pytests_colours_pass():
    Screen(out := io.StringIO(), has_colours=True).write("\x1b[31mF\x1b[0m\x1b[8m\r\u202e×")
    assert out.getvalue() == "\x1b[31mF\x1b[0m\\x1b[8m\\r\\u202e×"


def test_a_crashs_stack_is_read_from_its_top(tmp_path):
    (tmp_path / "log").write_text(
        "Fatal Python error: Aborted\n\nStack (most recent call first):\n"
        '  File "/v/lib/python3.8/site-packages/sdk/run.py", line 3 in go\n'
        '  File "/home/me/net.py", line 7 in forward\n  File "/home/me/net.py", line 9 in loss\n'
    )
    assert place(tmp_path / "log") == [
        '  at "/home/me/net.py", line 7, in forward',
        '  then "sdk/run.py", line 3, in go',
    ]


def test_any_error_on_a_full_disk_names_the_folder(tmp_path, monkeypatch):
    def fail(text):
        with space.watching(tmp_path, tmp_path):
            raise WorkerError(text)

    def no_room(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(WorkerError):
        fail(f"raised OSError: [Errno 27] File too large: {tmp_path}")
    with pytest.raises(space.DiskFull, match="a disk is full"):
        fail("raised OSError: [Errno 28] No space left on device: '/dev/shm/x'")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(space.DiskFull, match=f"the work folder {tmp_path} is full"):
        fail("raised RuntimeError: unexpected pos 704 vs 598")


@pytest.mark.parametrize(
    ("file", "says"),
    [
        ("/v/torch/utils/cpp_extension.py", "building the extension cpu_adam"),
        ("/v/huggingface_hub/file_download.py", "downloading org/model"),
        ("/v/model.py", ""),
    ],
)
def test_a_silent_build_or_download_is_named_from_the_calls(monkeypatch, file, says):
    monkeypatch.setattr("threading.main_thread", threading.current_thread)
    names = {"look": lambda: activity(Rank(None, 0, 1, 1))}
    exec(compile("def load(name, repo_id): return look()", file, "exec"), names)
    assert names["load"]("cpu_adam", "org/model") == says


def test_a_wait_for_a_lease_is_told_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    pool, told, polls = DevicePool("npu", ("0",)), [], []
    held, wait = pool.lease(1), Wait(told.append, 0)

    def waiting():
        wait.goes_on("waiting to lease")
        polls.append(1)
        if len(polls) == 3:
            held.release()

    pool.lease(1, waiting).release()
    assert [line.partition(" (")[0] for line in told] == ["waiting to lease"]


@pytest.mark.slow
def test_a_wait_is_shown_and_a_closed_terminal_loses_nothing(tmp_path):
    """The first notice is about a lease, the second is the trainer's, and then the line drops."""
    with_plugin(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        lease = DevicePool("mine", ("0",)).lease(1)
    screen, terminal = pty.openpty()
    words = [SUITES, *MINE, "--target=mine:waits", "--target-option=devices=1"]
    process = psutil.Popen(
        [sys.executable, "-m", "pytest", *words, "--truestep-json=results.json"],
        cwd=tmp_path,
        env=environment(tmp_path, HERE=str(tmp_path), TMPDIR=str(tmp_path)),
        stdout=terminal,
        stderr=terminal,
        preexec_fn=heed_signals,
    )
    os.close(terminal)

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 4096)

    read_until(b"the mine worker is waiting to lease 1 of the 1 mine devices")
    lease.release()
    read_until(b"the mine worker is flashing \\x1b[2J the card (")
    family = process.children(recursive=True)
    os.close(screen)
    process.send_signal(signal.SIGHUP)
    process.wait(120)
    assert json.loads((tmp_path / "results.json").read_text())["complete"] is False
    assert psutil.wait_procs(family, timeout=60)[1] == []
    assert list((tmp_path / ".truestep/runs").iterdir()) == []
