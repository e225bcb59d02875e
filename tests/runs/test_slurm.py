"""`--target-launcher "srun ..."`, against a real Slurm of two nodes."""

import shlex
import signal
import sys

import psutil
import pytest
from driving import SUITES, SUPPORT, TESTBED
from environments import private_slurm, python38, wait_for

FEW_CASES = ("-k", "loss_match and gpt-fp32")
BREAKING_CASE = ("-k", "test_gradients and awkward")

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def slurm():
    with private_slurm() as started:
        yield started


@pytest.fixture
def job(tmp_path):
    return tmp_path.name


@pytest.fixture
def through_srun(slurm, tmp_path, job):
    """Start the suites behind a noisy wrapper around srun, with jobs named after the test."""
    runs = []

    def start(options, *arguments):
        words = [str(SUPPORT / "banners.sh"), "srun", f"--job-name={job}", *options.split()]
        runs.append(slurm.suites(tmp_path, f"--target-launcher={shlex.join(words)}", *arguments))
        return runs[-1]

    yield start
    for run in runs:
        if run.process.poll() is None:
            run.process.kill()
    slurm.ask("scancel", f"--name={job}")


def passed(run):
    assert run.status == 0, run.output
    return [case for case in run.cases if case["outcome"] == "passed"]


def is_target_worker(process, job):
    try:
        return process.environ().get("SLURM_JOB_NAME") == job and "boot.py" in process.cmdline()[1]
    except (psutil.Error, IndexError):
        return False


def hangs(folder):
    return any("last words" in log.read_text() for log in folder.rglob("rank*.log"))


@pytest.mark.environment
def test_the_ipu_suites_pass_in_python_38_with_banners_and_spaces(
    slurm, through_srun, job, tmp_path
):
    (tmp_path / "the vendor's python").symlink_to(python38().parents[1])
    run = through_srun(
        "-n1",
        *("--target=ipu", "--target-option=backend=emulator", "-k", "not compiled_operators"),
        f"--target-python={tmp_path}/the vendor's python/bin/python",
        f"--truestep-workdir={tmp_path}/shared work folder",
    ).finish()
    cases = passed(run)
    assert {"loss_match", "checkpoint", "recompute", "masks"} <= {case["suite"] for case in cases}
    assert any("-fp16-" in case["id"] for case in cases)
    for case in run.cases:
        lacks = "it compiles" if case["suite"] == "operators" else "it does not offer"
        lacks = "it does not offer symbolic" if "any_size" in case["id"] else lacks
        lacks = "it does not show the device's memory" if case["suite"] == "memory" else lacks
        assert case["outcome"] in ("passed", "known") or lacks in case["reason"]
    versions = run.results["targets"][0]["versions"]
    assert (versions["python"][:4], versions["torch"][:4]) == ("3.8.", "2.0.")
    assert "Thank you" not in run.output
    # One job, and one more for the case that resumes in a new process.
    assert slurm.jobs(job) == ["COMPLETED"] * 2


@pytest.mark.parametrize(
    ("options", "nodes", "places"),
    [
        ("-n1", 1, ["n1 task 0 local 0 of 2", "n1 task 0 local 1 of 2"]),
        ("-n2 --nodes=1", 1, ["n1 task 0 local 0 of 2", "n1 task 1 local 1 of 2"]),
        ("--nodes=2 --label", 2, ["n1 task 0 local 0 of 1", "n2 task 1 local 0 of 1"]),
    ],
)
def test_two_ranks_and_one_process_share_a_launcher(
    slurm, through_srun, job, tmp_path, options, nodes, places
):
    targets = ("--truestep-plugin=testbed.placed", "--target=placed", f"--target-nodes={nodes}")
    run = through_srun(options, *targets, *FEW_CASES).finish()
    configs = [case["config"] for case in passed(run)]
    assert min(configs.count("eager"), configs.count("ddp")) > 1
    assert sorted(path.name for path in tmp_path.glob(".truestep/cache/placed/n*")) == places
    assert slurm.jobs(job) == ["COMPLETED"] * 2


def test_fewer_nodes_than_asked_for_are_refused(through_srun):
    run = through_srun("-n2 --nodes=1", "--target=cpu:ddp", "--target-nodes=2").finish()
    assert run.status == 1
    assert "asks for 2 nodes, but the launcher started tasks only on n1" in run.output


def test_a_wait_in_the_queue_is_shown(slurm, through_srun, job):
    with slurm.full():
        running = through_srun("-n1", "--target=cpu:eager", *FEW_CASES)
        running.until(lambda: "queued and waiting for resources" in running.output)
        assert "the cpu worker is waiting to start" in running.output
        assert slurm.jobs(job) == ["PENDING"]
    run = running.finish()
    assert passed(run)
    assert "the cpu worker started after" in run.output


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_pytest_cancels_a_queued_job(slurm, through_srun, job, ending):
    with slurm.full():
        running = through_srun("-n1", "--target=cpu:eager")
        running.until(lambda: "queued and waiting" in running.output)
        running.process.send_signal(ending)
        running.finish()
        wait_for(lambda: slurm.jobs(job) != ["PENDING"])
        assert slurm.jobs(job) == ["CANCELLED"]


def test_ctrl_c_cancels_a_running_job(slurm, through_srun, job, tmp_path):
    running = through_srun("-n1", *TESTBED, "--target=fragile:hang", *BREAKING_CASE)
    running.until(lambda: hangs(tmp_path))
    assert slurm.jobs(job) == ["RUNNING"]
    (worker,) = [p for p in psutil.process_iter() if is_target_worker(p, job)]
    running.process.send_signal(signal.SIGINT)
    assert running.finish().status == pytest.ExitCode.INTERRUPTED
    assert not worker.is_running()
    wait_for(lambda: slurm.jobs(job) != ["COMPLETING"])
    assert slurm.jobs(job) in (["CANCELLED"], ["FAILED"])  # Slurm's word for an aborted step


def test_a_hung_task_shows_where_it_stood(through_srun):
    running = through_srun(
        "-n1", *TESTBED, "--target=fragile:hang", "--target-timeout=8", *BREAKING_CASE
    )
    reason = running.finish().case("awkward")["reason"]
    assert reason.startswith("the fragile worker did not answer in 8 s")
    assert 'odd.py", line' in reason


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--partition=pod64", "Unable to allocate resources: Invalid partition name specified"),
        ("--ipus=4", "unrecognized option '--ipus=4'"),
    ],
)
def test_a_refused_job_gets_slurms_message(through_srun, options, says):
    run = through_srun(options, "--target=cpu:ddp").finish()
    assert run.status == 1
    (reason,) = [case["reason"] for case in run.cases if "never started" in case["reason"]]
    assert says in reason
    assert "Traceback" not in run.output


def test_a_preempted_job_gets_slurms_message_and_the_run_goes_on(
    slurm, through_srun, job, tmp_path
):
    cases = ("-k", "test_gradients and (awkward or probe)")
    running = through_srun("-n1", *TESTBED, "--target=fragile:rank_hang", *cases)
    running.until(lambda: hangs(tmp_path))
    slurm.ask("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    run = running.finish()
    assert run.case("awkward")["outcome"] == "error"
    assert "worker was killed by SIGTERM" in run.case("awkward")["reason"].splitlines()[0]
    assert "DUE TO PREEMPTION" in run.case("awkward")["reason"]
    assert run.case("probe")["outcome"] == "passed"
    assert slurm.jobs(job) == ["PREEMPTED", "COMPLETED"]


def test_a_task_that_crashes_is_named(through_srun):
    running = through_srun("--nodes=2", *TESTBED, "--target=fragile:rank_crash", *BREAKING_CASE)
    reason = running.finish().case("awkward")["reason"]
    assert reason.startswith("rank 1 of the fragile worker was killed by SIGSEGV")
    assert "the last words of the device" in reason


LEASE = """
import sys
from truestep import known_devices
from truestep.runs.planning.leases import find_pool

def waiting():
    sys.exit("it had to wait")

pool = find_pool("gpu", known_devices("cuda"), "", False)
lease = pool.lease(1, waiting)
print(*lease.ids, *pool.identities.values(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("uuid", "are_apart"), [("GPU-$SLURMD_NODENAME", True), ("", True), ("GPU-same", False)]
)
def test_two_jobs_that_both_see_gpu_0_share_a_lease_only_on_one_gpu(
    slurm, tmp_path, uuid, are_apart
):
    listing = f"GPU 0: A stand-in (UUID: {uuid})" if uuid else ""
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{listing}"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    words = ("env", f"PATH={tmp_path}", f"TMPDIR={tmp_path}", sys.executable, "-c", LEASE)
    jobs, lines = [], []
    for _ in range(2):
        jobs.append(slurm.start("srun", "--gpus=1", *words, stdin=-1, stdout=-1, text=True))
        lines.append(jobs[-1].stdout.readline().split())
    for started in jobs:
        started.communicate()
    assert [line[:1] for line in lines] == [["0"], ["0"] * are_apart]


def test_auto_fits_the_memory_of_the_jobs_cgroup(slurm, tmp_path):
    (job := tmp_path / "cgroup" / "slurm" / "job_1").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/slurm/job_1/step_0\n")
    mounts = "mount --bind cgroup /sys/fs/cgroup && mount --bind own /proc/$$/cgroup && exec"
    pytests = [sys.executable, "-m", "pytest", str(SUITES), "--target=cpu:eager", "-nauto"]
    words = ("srun", "-c2", f"--chdir={tmp_path}", "unshare", "--mount", "sh", "-c")
    for limit, workers in (("max", "2/2 workers"), (2 << 30, "1/1 worker")):
        (job / "memory.max").write_text(f"{limit}\n")
        line = f"{mounts} {shlex.join(pytests)} -k no_such_case"
        assert (
            f"created: {workers}" in slurm.start(*words, line, stdout=-1).communicate()[0].decode()
        )


@pytest.mark.parametrize("cores", [1, 2])
def test_threads_are_those_of_the_workers_task(slurm, tmp_path, cores):
    (tmp_path / "threads.py").write_text(
        "from truestep.worker.boot import threads_here\n"
        "print(threads_here(64, 'the login node', 1, 1), threads_here(64, '', 1, 1))\n"
    )
    said = slurm.ask("srun", f"-c{cores}", sys.executable, tmp_path / "threads.py")
    assert said.split() == [str(cores), "64"]
