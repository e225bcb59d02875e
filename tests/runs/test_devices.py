"""Workers lease devices, and `-n auto` fits the machine."""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from driving import SUITES, command, environment, run_suites

from truestep import Config, Devices, SetupError, Target, known_devices
from truestep.runs.planning.capacity import auto_workers
from truestep.runs.planning.leases import DevicePool, find_pool
from truestep.runs.planning.scope import Scope
from truestep.runs.planning.selection import Selection
from truestep.worker.host import limits
from truestep.worker.host.machine import share_crowded_cores
from truestep_deepspeed import plugin as deepspeed_plugin
from truestep_ipu import plugin as ipu
from truestep_torch import plugin as torch_plugin

TENANT = ("--truestep-plugin=testbed.tenant", "--target=tenant")
GIB = 1 << 30


@pytest.fixture(autouse=True)
def private_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)


def test_more_workers_than_devices_never_share_one(tmp_path):
    run = run_suites(tmp_path, *TENANT, "-n3", "-k", "test_gradients and gpt-fp32")
    outcomes = {case["config"]: case["outcome"] for case in run.cases}
    assert outcomes == {"a": "passed", "b": "passed", "both": "passed", "three": "unsupported"}
    assert sorted(run.results["targets"][0]["notes"]) == ["a held 1", "b held 1", "both held 2"]
    assert "tenant leases npu A, B" in run.output
    assert "it needs 3 devices, and there are 2" in run.output


def test_an_idle_worker_yields_its_device(tmp_path):
    (tmp_path / "test_idle.py").write_text(
        "from truestep import RunSpec\n"
        "from truestep.runs.planning.leases import DevicePool\n"
        "from truestep.testing import cases\n"
        "@cases(lambda scope: [RunSpec('probe')])\n"
        "def test_leaves_a_warm_worker(device, spec): device.train(spec, 1)\n"
        "def test_wants_every_device():\n"
        "    assert DevicePool('npu', ('A', 'B')).lease(2).ids == ['A', 'B']\n"
    )
    run = run_suites(tmp_path, TENANT[0], "--target=tenant:a", paths=["test_idle.py"])
    assert "2 passed" in run.output


@pytest.mark.parametrize("size", [4, 16])
def test_eight_tenants_of_mixed_sizes_all_get_their_turn(size):
    pool, taken, guard = DevicePool("npu", tuple(map(str, range(size)))), set(), threading.Lock()

    def tenant(seed):
        counts = random.Random(seed).choices([1, 1, 2, 4, size], k=4)
        for count in counts:
            lease = pool.lease(count)
            with guard:
                assert len(lease.ids) == count
                assert not taken & set(lease.ids)
                taken.update(lease.ids)
            time.sleep(0.005)
            with guard:
                taken.difference_update(lease.ids)
            lease.release()
        return len(counts)

    with ThreadPoolExecutor(8) as tenants:
        assert sum(tenants.map(tenant, range(8))) == 32


def test_the_lease_lasts_as_long_as_the_worker_and_no_longer():
    pool = DevicePool("npu", ("A",))
    lease = pool.lease(1)
    worker = subprocess.Popen(
        [sys.executable, "-c", "input()"], stdin=-1, pass_fds=lease.descriptors
    )
    lease.release()  # as when pytest is killed
    with ThreadPoolExecutor(1) as other:
        waiting = other.submit(pool.lease, 1)
        while not pool.is_wanted():
            time.sleep(0.01)
        assert not waiting.done()
        worker.kill()
        worker.communicate()
        assert waiting.result().ids == ["A"]
    assert not pool.is_wanted()


def fake_tool(tmp_path, monkeypatch, name, output):
    (tmp_path / name).write_text(f"#!/bin/sh\n/bin/cat <<'END'\n{output}\nEND\n")
    (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


NVIDIAS = "GPU 0: NVIDIA H100 (UUID: GPU-aaaa-1)\nGPU 1: NVIDIA H100 (UUID: GPU-bbbb-2)"
AMDS = "GPU[0]\t\t: Unique ID: 0xaa11\nGPU[1]\t\t: Unique ID: 0xbb22"


@pytest.mark.parametrize(
    ("given", "visible", "launcher", "ids"),
    [
        ("", None, False, ("0", "1")),
        ("", "3, 5,7", False, ("3", "5", "7")),
        ("", "", False, None),
        ("", None, True, None),
        ("2", "3,5,7", False, ("3", "5")),
        ("3", None, True, ("0", "1", "2")),
        ("1,", None, False, ("1",)),
        ("0,2", "3,5,7", False, ("3", "7")),
        ("5,7", "3,5,7", False, ("5", "7")),
        ("Shared", None, False, None),
    ],
)
def test_which_gpus_are_leased(tmp_path, monkeypatch, given, visible, launcher, ids):
    fake_tool(tmp_path, monkeypatch, "nvidia-smi", NVIDIAS)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    pool = find_pool("gpu", torch_plugin.truestep_devices(torch_plugin.GPU, {}), given, launcher)
    assert (pool and pool.ids) == ids


def gpus(monkeypatch, visible, given=""):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    return find_pool("gpu", known_devices("cuda"), given, False)


def test_a_hidden_gpu_cannot_be_asked_for(monkeypatch):
    with pytest.raises(SetupError, match="CUDA_VISIBLE_DEVICES allows 3, 5"):
        gpus(monkeypatch, "3,5", "0,4")


def must_wait(pool):
    def give_up():
        raise TimeoutError

    try:
        pool.lease(1, give_up).release()
    except TimeoutError:
        return True
    return False


def test_a_lease_goes_by_the_gpu_and_not_by_its_number(tmp_path, monkeypatch):
    fake_tool(tmp_path, monkeypatch, "nvidia-smi", NVIDIAS)
    lease = gpus(monkeypatch, "0").lease(1)
    assert must_wait(gpus(monkeypatch, "GPU-aaaa"))
    assert not must_wait(gpus(monkeypatch, "1"))
    fake_tool(tmp_path, monkeypatch, "nvidia-smi", "GPU 0: NVIDIA H100 (UUID: GPU-bbbb-2)")
    assert not must_wait(gpus(monkeypatch, "0"))
    lease.release()


def test_a_wait_for_one_device_holds_up_nobody_who_wants_another():
    first, other = DevicePool("npu", ("A",)), DevicePool("npu", ("B",))
    lease = first.lease(1)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(first.lease, 1)
        while not first.is_wanted():
            time.sleep(0.01)
        seen = other.is_wanted(), must_wait(other)
        lease.release()
        waiting.result().release()
    assert seen == (False, False)


def test_who_waits_is_told_who_holds_the_device():
    code = "from truestep.runs.planning.leases import DevicePool\n"
    code += "DevicePool('npu', 'A').lease(1); input(1)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as holder:
        holder.stdout.read(1)
        holders = DevicePool("npu", ("A",)).holders()
        holder.communicate(b"\n")
    assert holders == [holder.pid]
    assert DevicePool("npu", ("A",)).holders() == []


@pytest.mark.parametrize("plugin", [torch_plugin, deepspeed_plugin])
def test_amds_gpus_are_leased_within_what_slurm_gave(tmp_path, monkeypatch, plugin):
    fake_tool(tmp_path, monkeypatch, "rocm-smi", AMDS)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    arguments = (torch_plugin.GPU, {}) if plugin is torch_plugin else ({"accelerator": "auto"},)
    pool = find_pool("gpu", plugin.truestep_devices(*arguments), "", False)
    assert (pool.variable, pool.identities) == ("ROCR_VISIBLE_DEVICES", {"1": "0xbb22"})


def test_cuda_counts_as_nvidia_smi_does_unless_the_user_says(monkeypatch):
    assert known_devices("cuda").environment == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert known_devices("cuda").environment == {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0/task_0",
            {
                "slurm/job_7/memory.max": 3 * GIB,
                "slurm/job_7/memory.stat": f"anon {GIB}\nfile {GIB}",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "250000 100000",
                "slurm/job_8/memory.max": 1,
                "cpu.max": "max 100000",
            },
        ),
        (
            "5:memory:/slurm/job_7/step_0\n4:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 3 * GIB,
                "memory/slurm/job_7/memory.stat": f"total_rss {GIB}",
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_the_jobs_own_cgroup_limits_memory_and_cores(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (limits.memory_left(), limits.cores()) == (2 * GIB, 3)


@pytest.mark.parametrize("word", ["target:", "type:     "])
def test_groups_of_ipus_are_not_counted(tmp_path, monkeypatch, word):
    lines = [f"-+- Id:  [0], {word} [Fabric]", f"-+- Id: [1], {word} [PCIe]"]
    lines += [f"-+- Id: [2], {word} [Multi IPU]", " |--- Id: [0], DNC Id: [0]"]
    fake_tool(tmp_path, monkeypatch, "gc-info", "\n".join(lines))
    assert find_pool("ipu", ipu.truestep_devices({"backend": "auto"}), "", False).ids == ("0", "1")
    assert find_pool("ipu", ipu.truestep_devices({"backend": "emulator"}), "", False) is None


@pytest.mark.parametrize("given", ["0", "all", ",", "-2"])
def test_a_bad_device_list_is_refused(given):
    with pytest.raises(SetupError, match="give a count"):
        find_pool("gpu", Devices("gpu"), given, False)


def scope(devices=0, launcher=(), **config):
    pool = DevicePool("npu", tuple(map(str, range(devices)))) if devices else None
    selection = Selection(Target("npu", "", "a:B"), (), {}, "python", False, launcher, pool)
    return Scope(selection, Config("c", **config), "quick", 0, 2, {}, ())


@pytest.mark.parametrize(
    ("scopes", "cores", "gibibytes", "workers"),
    [
        ([scope()], 8, 64, 8),
        ([scope()], 64, 8, 5),
        ([scope(distributed=True)], 64, 8, 2),
        ([scope(4)], 64, 512, 4),
        ([scope(16, replicated=True)], 64, 512, 8),
        ([scope(launcher=("srun",))], 128, 512, 4),
        ([scope(1, replicated=True)], 64, 1, 1),
    ],
)
def test_auto_is_what_the_devices_and_the_memory_carry(scopes, cores, gibibytes, workers):
    assert auto_workers(scopes, cores, gibibytes * GIB) == workers


def test_auto_reaches_xdist(tmp_path):
    words = ["pytest", SUITES, *TENANT, "-n", "auto", "-k", "no_such_case"]
    run = command(tmp_path, *words, env=environment(NPUS="B"))
    assert "created: 1/1 worker" in run.output


@pytest.mark.parametrize(
    ("ranks", "cores", "given", "expected"),
    [
        (2, 2, "SCHED_OTHER", "SCHED_BATCH"),
        (4, 1, "SCHED_OTHER", "SCHED_BATCH"),
        (2, 3, "SCHED_OTHER", "SCHED_OTHER"),
        (1, 1, "SCHED_OTHER", "SCHED_OTHER"),
        (2, 2, "SCHED_IDLE", "SCHED_IDLE"),
    ],
)
def test_only_crowded_ranks_change_their_scheduling(monkeypatch, ranks, cores, given, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))

    def policy_of_a_later_thread():
        os.sched_setscheduler(0, getattr(os, given), os.sched_param(0))
        share_crowded_cores(ranks)
        with ThreadPoolExecutor(1) as later:
            return later.submit(os.sched_getscheduler, 0).result()

    with ThreadPoolExecutor(1) as rank:  # a policy is one thread's, so pytest's own stays
        assert rank.submit(policy_of_a_later_thread).result() == getattr(os, expected)
