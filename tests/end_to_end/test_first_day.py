"""What a machine with real devices does differently, each with a stand-in. None needs a GPU."""

import json
import re
import types

import pytest
import torch
from driving import SUPPORT, command, environment, run_suites

from truestep import Context, RunSpec, Unsupported, set_tf32
from truestep.worker import damage
from truestep.workloads.gpt import Gpt
from truestep_deepspeed import runtime
from truestep_torch.device import DeviceTrainer
from truestep_torch.trainer import TorchTrainer

OURS = "--truestep-plugin=testbed.first_day"
PLAIN = "test_gradients and gpt-fp32-sgd and not checkpointing and not loop"


@pytest.fixture(autouse=True)
def private_leases(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def plan(folder, *arguments):
    return command(folder, "truestep", "run", "--plan", "-k", "test_gradients", *arguments).output


def replicas(output):
    found = re.findall(r"\[\w+:(\w+)-gpt-fp32-sgd(\S*)\]", output)
    return {config: int(([*re.findall(r"-rep(\d+)", rest), 1])[0]) for config, rest in found}


@pytest.mark.parametrize(
    ("devices", "ranks", "expected", "says"),
    [
        (1, (), (1, 2), "gpu has one device, so it takes 1 rank"),
        (8, (), (2, 4), "--target-ranks all uses its 8 devices"),
        (8, ("--target-ranks=all",), (8, 8), "pipeline takes 4 of the 8 ranks"),
        (1, ("--target-ranks=2",), (2, 4), "gpu leases gpu 0"),
    ],
)
def test_the_ranks_follow_the_devices(tmp_path, devices, ranks, expected, says):
    targets = [f"--target=gpu:{name}" for name in ("ddp", "hsdp", "pipeline")]
    output = plan(tmp_path, *targets, f"--target-option=devices={devices}", *ranks)
    assert tuple(map(replicas(output).get, ("ddp", "hsdp"))) == expected, output
    assert says in output


def test_all_devices_cannot_be_counted_behind_a_launcher(tmp_path):
    output = plan(tmp_path, "--target=gpu", "--target-ranks=all", "--target-launcher=env")
    assert "cannot count the devices behind the launcher of gpu; give their number" in output


@pytest.mark.slow
def test_one_device_judges_what_it_can_and_names_the_rest(tmp_path):
    options = ("--target=cpu", "--target-option=devices=1", "--truestep-level=full")
    chosen = "test_gradients and awkward-fp32 and not compile and not checkpointing and not format"
    run = run_suites(tmp_path, *options, "-k", chosen)
    judged = {case["config"] for case in run.cases if case["outcome"] in ("passed", "known")}
    assert judged == {"eager", "ddp", "fsdp2", "tensor_parallel", "pipeline"}, run.output
    assert run.status == 0
    assert re.search(r"left out: cpu:hsdp: .*needs 2 devices, and there is 1\n", run.output)
    assert "there was one rank, so nothing was split" in run.output.splitlines()[-1]


def test_workers_on_the_cpu_see_no_gpu_and_none_of_mpis_numbers(tmp_path):
    mpirun = "env OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_LOCAL_RANK=0"
    arguments = (OURS, "--target=telling:ddp", f"--target-launcher={mpirun}", "-k", PLAIN)
    run = run_suites(tmp_path, *arguments, env=environment(CUDA_VISIBLE_DEVICES="0,1"))
    assert run.status == 0, run.output
    seen = json.loads((tmp_path / ".truestep/cache/telling/rank1.json").read_text())
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["LOCAL_RANK"]) == ("", "1")
    assert [name for name in seen if name.startswith("OMPI_COMM")] == []


@pytest.mark.parametrize("others", ["", "ValueError: theirs"])
def test_a_refusal_by_some_ranks_alone_gives_the_worker_up(tmp_path, others):
    def refuse():
        raise ValueError("ours")

    damage.Channel(tmp_path).put("load.outcome1", others)
    context = types.SimpleNamespace(scratch=tmp_path, rank=0, ranks=2)
    if others:
        assert damage._together(context, "load", refuse) == (None, "ValueError: ours")
    else:
        with pytest.raises(ValueError, match="ours"):
            damage._together(context, "load", refuse)


def on_tensor_cores(folder, *arguments, **variables):
    given = " ".join(f"{name}={value}" for name, value in variables.items())
    launcher = f"--target-launcher=env PYTHONPATH={SUPPORT / 'tensor_cores'}:{SUPPORT} {given}"
    return run_suites(folder, launcher, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("is_forced", [False, True])
def test_deepspeed_turns_tf32_off_or_declares_it(tmp_path, is_forced):
    chosen = f"{PLAIN} or kernel_vision and (test_gradients or test_operators)"
    variables = {"NVIDIA_TF32_OVERRIDE": int(is_forced)}
    run = on_tensor_cores(tmp_path, "--target=deepspeed:zero2", "-k", chosen, **variables)
    assert set(run.verdicts.values()) == {"passed"}, run.output
    assert ("TF32 stays on" in run.output) == is_forced


@pytest.mark.slow
@pytest.mark.parametrize(("target", "cuts"), [("cpu:eager", ""), ("opaque", ""), ("opaque", "1")])
def test_a_failure_that_fits_tf32_says_so(tmp_path, target, cuts):
    arguments = (OURS, f"--target={target}", "-k", PLAIN)
    run = on_tensor_cores(tmp_path, *arguments, STUCK_IN_TF32=1, TF32_CUTS=cuts)
    assert {case["cause"] for case in run.cases} == {"undeclared_tf32"}, run.output
    assert ("in TF32 in aten." in run.output) == (target == "cpu:eager")


def test_a_models_own_switches_are_turned_off():
    torch.set_float32_matmul_precision("medium")
    torch.backends.fp32_precision = "tf32"
    set_tf32(False)
    owners = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)
    assert {owner.fp32_precision for owner in owners} <= {"ieee", "none"}
    torch.backends.cudnn.allow_tf32 = True


def built(folder, deterministic, timed):
    workload, spec, options = Gpt(), RunSpec("gpt"), {"deterministic": deterministic}
    example = workload.batch(spec, 0)
    context = Context("eager", options, workload, example, 0, folder, folder, timed=timed)
    return DeviceTrainer(workload.build(spec), spec, context)


@pytest.mark.parametrize(
    ("option", "timed", "expected"),
    [("on", False, True), ("on", True, False), ("always", True, True), ("off", False, False)],
)
def test_benchmarks_time_the_usual_kernels(tmp_path, monkeypatch, option, timed, expected):
    asked, trainer = [], built(tmp_path, option, timed)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", asked.append)
    trainer._set_kernels(trainer.spec, trainer.context)
    assert asked == [expected]


def test_a_kernel_without_a_deterministic_form_points_to_the_option(tmp_path, monkeypatch):
    def unpool(*_):
        torch.use_deterministic_algorithms(True)
        try:
            torch.nn.functional.max_unpool1d(torch.ones(1, 1), torch.zeros(1, 1).long(), 2)
        finally:
            torch.use_deterministic_algorithms(False)

    monkeypatch.setattr(TorchTrainer, "forward", unpool)
    trainer = built(tmp_path, "on", False)
    with pytest.raises(Unsupported, match=r"^max_unpool.*give --target-option deterministic=off"):
        trainer.step(trainer.context.example)


def test_deepspeeds_own_choice_of_accelerator_stands(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "xpu")
    assert runtime.accelerator_for({"accelerator": "auto"}) == "xpu"
    assert runtime.accelerator_for({"accelerator": "cpu"}) == "cpu"


@pytest.mark.parametrize(
    ("is_prebuilt", "lacks"), [(True, None), (False, r"ninja and a C\+\+.*nvcc")]
)
def test_a_prebuilt_op_needs_no_compiler(tmp_path, monkeypatch, is_prebuilt, lacks):
    op = types.SimpleNamespace(name="fused_adam")
    accelerator = types.SimpleNamespace(_name="cuda", create_op_builder=lambda _: op)
    deepspeed = type("DeepSpeed", (), {"get_accelerator": lambda: accelerator})
    info = types.SimpleNamespace(accelerator_name="cuda", installed_ops={op.name: is_prebuilt})
    monkeypatch.setitem(runtime.sys.modules, "deepspeed.git_version_info", info)
    monkeypatch.setattr(runtime.shutil, "which", lambda _: None)
    if lacks:
        with pytest.raises(Unsupported, match=lacks):
            runtime.build_op(deepspeed, "FusedAdamBuilder", tmp_path)
    else:
        runtime.build_op(deepspeed, "FusedAdamBuilder", tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_targets_tells_what_a_machine_can_do(tmp_path):
    env = environment(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1", CXX="no-such-compiler")
    words = ("truestep", "targets", "ipu", "--target-option=devices=1")
    output = command(tmp_path, *words, env=env).output
    for expected in (
        r"devices: 1 to lease",
        r"ranks: 1 in single",
        r"not found: C\+\+",
        r"precision: .*TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1",
        r"left out: \d+ in pipelined, since it needs 2 devices, and there is 1",
        r"quick level: \d+ cases in single, replicated; roughly \d+ s",
    ):
        assert re.search(expected, output), output
