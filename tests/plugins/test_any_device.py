"""Any device, compiler and optimizer through options alone, and the configurations with a mesh."""

import shutil

import pytest
import torch
from driving import ROOT, SUPPORT, environment, run_suites
from watching import variables, watch

from truestep import RunSpec, Unsupported
from truestep.engine.oracles.given import rule_for
from truestep_torch import abilities, optimizers

DEVICE = ROOT / "examples" / "python_device.py"
PLAIN = "gpt-fp32-sgd and not checkpointing"
WRONG_KERNEL = """
from python_device import KERNELS, aten

KERNELS[aten.gelu_backward.default] = lambda *args, **kwargs: 1.01 * aten.gelu_backward(*args)
"""
CARELESS = """
import os, python_device, torch

torch.__future__.set_overwrite_module_params_on_conversion(True)
crash = lambda storage, place: None if place == "cpu" else os.abort()
torch.serialization.register_package(-1, lambda storage: None, crash)
python_device.KERNELS[torch.ops.aten.expm1.default] = lambda x: os.abort()
"""
SCRIPT = """
import python_device, torch

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.to("standin").parameters())
for rows in torch.randn(9, 5, 4):
    model(rows.to("standin")).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
"""


def options(**given):
    return [f"--target-option={key.rstrip('_')}={value}" for key, value in given.items()]


def on_the_device(folder, target, chosen, module="python_device", *more):
    shutil.copy(DEVICE, folder)
    given = options(device="standin", import_=module)
    return run_suites(
        folder, f"--target={target}", *given, *more, "-k", chosen, env=environment(cold=True)
    )


@pytest.mark.slow
def test_a_wrong_kernel_of_a_device_is_named_and_the_device_is_described(tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_KERNEL)
    run = on_the_device(tmp_path, "torch:eager", f"test_gradients and {PLAIN}", "wrong")
    assert run.case("test_gradients")["cause"] == "wrong_kernel", run.output
    assert "aten.gelu_backward" in run.output
    assert "a stand-in device" in run.output
    assert "which lacks pinned memory" in run.output
    assert run.results["targets"][0]["hardware"] is False


@pytest.mark.slow
def test_what_the_trainer_works_round_fails_a_case_and_so_does_a_crash_on_the_tour(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    page = (ROOT / "docs" / "torch.md").read_text().partition("```toml")[2].partition("```")[0]
    (tmp_path / "known.toml").write_text(page.replace("npu", "standin").replace("==2.13.*", ">2"))
    chosen = f"traps or other_operators or test_updates and {PLAIN}"
    run = on_the_device(tmp_path, "torch:eager", chosen, "careless", "--known-failures=known.toml")
    assert run.case("test_updates")["outcome"] == "passed", run.output
    assert run.case("stay_tied")["outcome"] == "known"
    assert "the plugin tied weights again" in run.output
    assert run.case("loads_onto")["cause"] == "loads_only_onto_the_cpu"
    assert "SIGABRT" in run.case("loads_onto")["reason"]
    assert run.case("other_operators")["outcome"] == "error"


@pytest.mark.parametrize(
    ("error", "is_lacking"),
    [(RuntimeError("\"mm\" not implemented for 'Half'"), True), (RuntimeError("bad tile"), False)],
)
def test_only_a_refusal_makes_a_precision_or_a_kernel_unsupported(monkeypatch, error, is_lacking):
    def attempt(_):
        raise error

    monkeypatch.setattr(abilities, "_TRIALS", {"fp16": attempt})
    assert bool(abilities.lacking.__wrapped__(torch.device("meta"))) == is_lacking
    with pytest.raises(Unsupported if is_lacking else RuntimeError):
        optimizers.require_kernel(RunSpec().with_variant("update", "fused"), attempt, torch.ones(1))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager_decomp_partition"])
def test_to_name_a_compiler_is_to_run_it(tmp_path, compiler):
    run = run_suites(tmp_path, "--target=torch", *options(compiler=compiler), "--truestep-plan")
    assert "truestep: torch:eager, torch:ddp, torch:compile;" in run.output
    assert "traps" not in run.output  # which are for other devices than the CPU


@pytest.mark.slow
def test_a_script_on_a_device_is_watched(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = watch(tmp_path, "--", "python", "train.py", env=variables(DEVICE.parent))
    assert run.output.count("FAILED in combine: 8 links judged, 0 not judged") == 1, run.output
    assert "ran on standin" in run.output


def test_an_unknown_device_is_refused_with_the_cure(tmp_path):
    run = run_suites(tmp_path, "--target=torch:eager", *options(device="npu"), "-k", PLAIN)
    assert run.status != 0
    assert "--target-option import=torch_npu" in run.output


@pytest.mark.slow
def test_one_configurations_failed_start_does_not_stop_the_next(tmp_path):
    given = options(compiler="always_raises", import_="odd_parts")
    targets = ("--target=cpu:compile", "--target=cpu:tensor_parallel")
    run = run_suites(tmp_path, *targets, *given, "-k", f"test_updates and {PLAIN} and not norms")
    assert "this backend has no graphs" in run.case("cpu:compile")["reason"], run.output
    assert run.case("cpu:tensor_parallel")["outcome"] == "passed"
    assert run.status != 0


@pytest.mark.slow
def test_any_registered_compiler_runs_and_another_is_refused(tmp_path):
    def run_with(name):
        given = options(compiler=name, import_="odd_parts")
        return run_suites(
            tmp_path, "--target=cpu:compile", *given, "-k", f"test_updates and {PLAIN}"
        )

    assert run_with("as_it_is").status == 0
    assert "torch.compile has no backend 'as_it_was'" in run_with("as_it_was").output


@pytest.mark.parametrize(
    ("name", "outcome"),
    [("Signs", "passed"), ("WrongInFloat32", "failed"), ("Narrow", "unsupported")],
)
def test_a_users_optimizer_is_held_to_its_own_code(tmp_path, name, outcome):
    shutil.copy(SUPPORT / "odd_parts.py", tmp_path / "mine.py")
    given = options(optimizer=f"mine:{name}", optimizer_arguments='{"lr": 0.01, "keep": 0.5}')
    chosen = "awkward and (test_updates or test_saving_disturbs) and not checkpointing"
    run = run_suites(tmp_path, "--target=cpu:eager", *given, "-k", chosen)
    assert run.case("test_updates")["outcome"] == outcome, run.output
    assert run.case("test_saving_disturbs")["outcome"] == "passed"
    assert (run.status == 0) == (outcome == "passed")


@pytest.mark.parametrize(
    ("name", "why"), [("Coupled", "what the others hold"), ("Noisy", "random numbers")]
)
def test_a_class_that_cannot_be_run_alone_says_why(name, why):
    with pytest.raises(Unsupported, match=why):
        rule_for(RunSpec(optimizer="given", optimizer_class=f"odd_parts:{name}"))


@pytest.mark.slow
def test_the_meshes_find_torchs_faults_and_resume_on_another_mesh(tmp_path):
    targets = ("--target=cpu:tensor_parallel", "--target=cpu:pipeline")
    chosen = "test_gradients and (log_softmax or calls.two and gpt-fp32-sgd-acc4-calls) or ranks1"
    run = run_suites(tmp_path, *targets, "--truestep-level=full", "-k", chosen)
    assert run.status == 0, run.output
    assert run.case("gpt_log_softmax")["outcome"] == "known"
    assert run.case("acc4-calls.two_scaled]")["outcome"] == "known"
    assert run.case("acc4-calls.two-")["outcome"] == "passed"
    for config in ("pipeline", "tensor_parallel"):
        assert run.case(config, "another_number_of_ranks")["outcome"] == "passed"
