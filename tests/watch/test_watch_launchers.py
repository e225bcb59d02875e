"""`truestep watch` under each launcher, and DeepSpeed's view of its own engines."""

import json
import socket
import subprocess
import sys

import pytest
from driving import SUPPORT, command, environment
from environments import private_slurm, python38
from watching import SCRIPT, assert_nothing_is_left, variables, watch

TORCHRUN = ("torchrun", "--standalone", "--nproc-per-node=2")
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}, "gradient_clipping": 0.05}


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ENGINES = {
    **{f"zero{stage}": zero(stage) for stage in range(4)},
    **{f"zero{stage}-bf16": {**zero(stage), **BF16} for stage in range(4)},
    **{f"zero{stage}-fp16": {**zero(stage), **FP16} for stage in range(4)},
    "zero1-bf16-wide": {**zero(1), **BF16, "data_types": {"grad_accum_dtype": "fp32"}},
    "zero2-offload": zero(2, **OFFLOAD),
    "zero2-round-robin": zero(2, round_robin_gradients=True),
    "zero3-offload": zero(3, offload_param={"device": "cpu"}, **OFFLOAD),
    "zero3-sub-groups": zero(3, sub_group_size=10, stage3_param_persistence_threshold=0),
    "zero2-narrow": {**zero(2), "communication_data_type": "bf16"},
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_two_ranks_are_sound(run, folder):
    assert run.status == 0, run.output
    assert {run.verdicts[f"watch::{link}"] for link in ("combine", "update")} == {"passed"}
    assert run.verdicts["watch::replicas"] == "passed"
    assert "2 ranks" in run.output
    assert_nothing_is_left(folder)


@pytest.mark.slow
def test_torchrun_whose_ranks_bypass_ddp_fails_and_leaves_no_rank(tmp_path):
    run = watch(tmp_path, "--", *TORCHRUN, SCRIPT, "bypass")
    assert run.status == 1, run.output
    assert run.verdicts["watch::replicas"] == "failed"
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_ranks_that_the_script_spawns_are_watched(tmp_path):
    assert_two_ranks_are_sound(watch(tmp_path, "--", "python", SCRIPT, "spawn"), tmp_path)


@pytest.mark.verify
def test_a_ranks_crash_is_shown_in_place_of_torchruns_report(tmp_path):
    run = watch(tmp_path, "--", *TORCHRUN, SCRIPT, "crash=1")
    assert run.status == 3
    assert "ValueError: the corpus has a hole" in run.output
    assert "ChildFailedError" not in run.output
    assert_nothing_is_left(tmp_path)


@pytest.mark.verify
def test_accelerate_launch(tmp_path):
    launch = ("accelerate", "launch", "--multi_gpu", "--num_processes=2", "--gpu_ids=all")
    run = watch(tmp_path, "--", *launch, f"--main_process_port={free_port()}", SCRIPT)
    assert_two_ranks_are_sound(run, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("zero2-fp16", marks=pytest.mark.slow),
        *(
            pytest.param(n, marks=pytest.mark.verify)
            for n in ("zero0", "zero1-bf16", "zero3-sub-groups")
        ),
    ],
)
def test_deepspeeds_launcher(tmp_path, name):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    launch = ("deepspeed", "--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1")
    script = (SUPPORT / "watched_engine.py", json.dumps(ENGINES[name]))
    run = watch(tmp_path, "--", *launch, f"--master_port={free_port()}", *script)
    assert run.status == 0, run.output
    assert "2 ranks" in run.output
    assert_nothing_is_left(tmp_path)


# As ssh does, it starts each node's command with no variable of ours. It has only this machine,
# and so it must not pass on the launcher's `pkill`.
PDSH = """#!/bin/bash
shift 5
case "$*" in *pkill*) exit ;; esac
for node in 0 1; do
    line="$*"
    env -i PATH=/usr/bin:/bin DS_ACCELERATOR=cpu OMP_NUM_THREADS=1 bash -c "${line//%n/$node}" &
done
wait
"""


@pytest.mark.slow
def test_deepspeeds_launcher_over_pdsh_hands_on_only_pythonpath(tmp_path):
    (tmp_path / "hosts").write_text("one slots=1\ntwo slots=1\n")
    (pdsh := tmp_path / "pdsh").write_text(PDSH)
    pdsh.chmod(0o755)
    env = variables()
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    launch = ("deepspeed", "--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1")
    run = watch(tmp_path, "--", *launch, f"--master_port={free_port()}", SCRIPT, env=env)
    assert_two_ranks_are_sound(run, tmp_path)


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        pytest.param("", 0, marks=pytest.mark.slow),
        pytest.param("halved", 1, marks=pytest.mark.verify),
    ],
)
def test_deepspeeds_pipeline(tmp_path, fault, status):
    script = (SUPPORT / "watched_engine.py", json.dumps({"stages": 2, **zero(1)}), fault)
    run = watch(tmp_path, "--", *TORCHRUN, *script)
    assert (run.status, run.verdicts["watch::loss"] == "failed") == (status, bool(fault)), (
        run.output
    )


@pytest.mark.slow
def test_a_loss_scale_that_deepspeed_only_takes_out_is_caught(tmp_path):
    """The fault of examples/faults/deepspeed_zero0_fp16_unscaled.py."""
    script = (SUPPORT / "watched_engine.py", json.dumps(ENGINES["zero0-fp16"]))
    run = watch(tmp_path, "--", *TORCHRUN, *script)
    assert (run.status, run.verdicts["watch::loss"]) == (1, "failed"), run.output
    assert "divided by the loss scale once too often" in " ".join(run.output.split())


@pytest.mark.verify
def test_deepspeeds_hidden_step_is_a_warning(tmp_path):
    """The fault of examples/faults/deepspeed_zero0_hidden_step.py."""
    script = (SUPPORT / "watched_engine.py", json.dumps({"bf16": {"enabled": True}}))
    run = watch(tmp_path, "--strict", "--", *TORCHRUN, *script)
    assert (run.status, run.verdicts["watch::loop"]) == (1, "failed"), run.output
    assert "steps before any backward pass" in " ".join(run.output.split())
    assert "no gradient reached" not in run.output


@pytest.mark.slurm
def test_srun_on_two_nodes_is_judged_and_its_job_ends(tmp_path):
    srun = ("srun", "--job-name=watched", "--nodes=2", "--label", sys.executable, SCRIPT)
    with private_slurm() as slurm:
        words = (sys.executable, "-m", "truestep", "watch", "--", *srun)
        process = slurm.start(*words, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert (process.returncode, "2 ranks" in output) == (0, True), output
        assert not {"RUNNING", "PENDING"} & set(slurm.jobs("watched"))
    assert_nothing_is_left(tmp_path)


@pytest.mark.environment
def test_python_38_with_torch_20_and_no_truestep_installed(tmp_path):
    run = watch(tmp_path, "--", python38(), SCRIPT, "stale")
    assert run.verdicts["watch::combine"] == "failed", run.output
    assert run.verdicts["watch::update"] == "passed"
    assert run.results["targets"][0]["versions"]["torch"].startswith("2.0.")


@pytest.mark.verify
def test_deepspeeds_view_gives_the_gradients_that_plain_autograd_does(tmp_path):
    refused = {"autocast": {**zero(0), "torch_autocast": {"enabled": True, "dtype": "float16"}}}
    words = (SUPPORT / "viewed_engines.py", json.dumps({**ENGINES, **refused}))
    env = environment(DS_ACCELERATOR="cpu")
    done = command(tmp_path, "torch.distributed.run", *TORCHRUN[1:], *words, env=env)
    assert done.status == 0, done.output
    found = json.loads((tmp_path / "viewed.json").read_text())
    assert "torch_autocast in fp16" in found.pop("autocast")["unsupported"]
    assert found.keys() == ENGINES.keys()
    for name, seen in found.items():
        narrow = "float16" if "fp16" in name else "bfloat16" * ("bf16" in name or "narrow" in name)
        # The view must show deepspeed_zero0_fp16_unscaled.py's fault, and zero0_hidden_step.py's.
        is_unscaled, has_hidden_step = name == "zero0-fp16", name.startswith("zero0-")
        gradient = seen["if_unscaled_twice" if is_unscaled else "gradient"]
        assert gradient < (0.03 if narrow else 1e-4), name
        assert seen["if_decayed_once"] < 1e-7 if has_hidden_step else seen["master"] == 0, name
        assert (seen["shapes"], seen["ranks"]) == (True, [0, 1]), name
        assert seen["reduced_in"] == narrow, name
        assert (seen["skips"] > 0) == ("fp16" in name and not is_unscaled), name
        assert seen["loss_scale"] == (2 ** (20 - seen["skips"]) if "fp16" in name else 1), name
