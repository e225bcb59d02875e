"""What holds for any launcher, and needs no Slurm."""

import sys
import time
from pathlib import Path

import pytest
from driving import run_suites

import truestep.worker.boot
from truestep.errors import SetupError
from truestep.protocol.messages import WorkerSettings
from truestep.protocol.requests import Ping, RankNumber
from truestep.runs.running.process import Worker
from truestep.worker.host.placement import places


def start(folder, script, tell=lambda line: None):
    """A worker of one process behind a shell script, in which "$@" is the worker."""
    command = ["sh", "-c", script, "sh", sys.executable, truestep.worker.boot.__file__]
    return Worker("the worker", command, folder / "channel", WorkerSettings(), tell)


def answer(worker, limit=600):
    """Each rank's answer to a request that imports nothing."""
    try:
        return worker.receive(worker.send(Ping()), limit)
    finally:
        worker.stop()


def test_time_in_the_queue_is_not_counted(tmp_path, monkeypatch):
    real, skipped, told = time.monotonic, [], []

    def a_day_passes_then_it_starts(line):
        told.append(line)
        if not skipped:
            skipped.append(86400)
        else:
            (tmp_path / "go").touch()

    monkeypatch.setattr("time.monotonic", lambda: real() + sum(skipped))
    script = f'echo "place 7 in line"; until [ -e "{tmp_path}/go" ]; do sleep 0.1; done; "$@"'
    assert answer(start(tmp_path, script, a_day_passes_then_it_starts)) == [RankNumber(0)]
    assert "the worker is waiting to start (864" in told[1]
    assert told[1].endswith(": place 7 in line")
    assert told[2].startswith("the worker started after 864")


def test_of_two_unnumbered_tasks_only_one_serves_one_process(tmp_path):
    assert len(answer(start(tmp_path, '"$@" & "$@"; wait'))) == 1
    written = {path.name for path in Path(tmp_path, "channel").glob("t*")}
    assert written == {"ticket.0", "ticket.1", "task.0"}


def test_pytest_may_itself_be_a_task_of_a_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "3")
    assert answer(start(tmp_path, '"$@"')) == [RankNumber(0)]


@pytest.mark.parametrize(
    ("hosts", "ranks", "nodes", "expected"),
    [
        ("a", 4, 1, [(4, 0, 4)]),
        ("aa", 1, 1, [(1, 0, 1), None]),
        ("aabb", 2, 2, [(1, 0, 1), None, (1, 0, 1), None]),
        ("aabb", 8, 2, [(2, 0, 4), (2, 2, 4), (2, 0, 4), (2, 2, 4)]),
        ("ab", 3, 2, [(2, 0, 2), (1, 0, 1)]),
    ],
)
def test_ranks_are_divided_among_tasks(hosts, ranks, nodes, expected):
    found = places(list(hosts), ranks, nodes)
    assert [p and (p.ranks, p.first_on_node, p.ranks_on_node) for p in found] == expected


def test_too_few_nodes_are_refused():
    with pytest.raises(SetupError, match="tasks only on a; ask it"):
        places(["a", "a"], 2, 2)


def test_xdist_gateways_run_the_suites(tmp_path):
    gateways = ("--dist=load", "--tx", f"2*popen//python={sys.executable}//chdir={tmp_path}")
    cases = ("--target=cpu:eager", "-k", "test_gradients and gpt-")
    run = run_suites(tmp_path, *gateways, *cases, paths=("--pyargs", "truestep_suites"))
    assert run.status == 0, run.output
    assert "2 workers" in run.output
    assert set(run.verdicts.values()) == {"passed"}
