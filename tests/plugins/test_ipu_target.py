"""The `ipu` target says what it ran on, and uses the emulator only where nothing real is near."""

import sys

import pytest
from driving import environment, run_suites

from truestep import SetupError, Site
from truestep_ipu import backend

ONE_CASE = ("--target=ipu", "-k", "test_gradients and gpt-fp32")
# One downloads a tokenizer, and the other collects OpInfo's samples.
OFFLINE = ("--target=ipu", "-k", "not pretraining and not compiled_operators")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ipu")


@pytest.fixture(scope="module")
def quick(folder):
    return run_suites(folder, *OFFLINE)


def test_the_quick_level_passes_in_all_four_suites(quick):
    assert quick.status == 0, quick.output
    passed = [case for case in quick.cases if case["outcome"] == "passed"]
    assert {c["suite"] for c in passed} >= {"loss_match", "checkpoint", "recompute", "masks"}
    in_fp32 = [c for c in passed if "test_gradients" in c["id"] and "fp32" in c["id"]]
    assert {case["config"] for case in in_fp32} == {"single", "pipelined", "replicated"}


def test_poptorchs_faults_cost_one_case_and_the_workarounds_are_told(quick):
    known = [case["id"] for case in quick.cases if case["outcome"] == "known"]
    assert known == ["traps::test_a_weight_that_is_not_contiguous[ipu:single]"]
    assert "awkward: the plugin made head.weight contiguous" in quick.output
    assert "awkward: the plugin keeps num_batches_tracked in float32" in quick.output


def test_each_trap_is_a_known_failure(tmp_path):
    run = run_suites(tmp_path, "--target=ipu", "--truestep-level=full", "-k", "test_traps")
    assert (run.status, list(run.verdicts.values())) == (0, ["known"] * 4), run.output


def test_every_output_names_the_emulator(quick):
    lines = quick.output.splitlines()
    caveat = "emulator, which proves the plugin and the suites, not an IPU"
    first_case = next(i for i, line in enumerate(lines) if ".py ." in line)
    assert any(caveat in line for line in lines[:first_case])
    assert caveat in lines[-1]
    (target,) = quick.results["targets"]
    assert (target["backend"], target["hardware"]) == ("emulator", False)
    assert "IPU 1: bert.encoder.layer.0, bert.encoder.layer.1 > IPU 0: bert.pooler" in quick.output


def test_builds_are_few_and_counted_truly(quick, folder):
    executables = list(folder.glob(".truestep/cache/ipu/emulator/*/*.popef"))
    assert len(executables) == quick.results["targets"][0]["builds"] == 13
    # The plan cannot know which runs will be unobserved.
    assert "11 builds" in run_suites(folder, *OFFLINE, "--truestep-plan").output


def test_recompute_is_still_proved_from_cached_executables(quick, folder):
    for forgotten in (False, True):
        counts = list(folder.glob(".truestep/cache/ipu/emulator/*/*.recomputed"))
        assert counts
        for file in counts if forgotten else ():
            file.unlink()
        again = run_suites(folder, "--target=ipu", "-k", "on_equals_off and dropout")
        assert list(again.verdicts.values()) == ["passed"]


def test_require_hardware_fails_on_the_emulator(tmp_path):
    run = run_suites(tmp_path, *ONE_CASE, "--require-hardware")
    assert run.status == 1
    assert "--require-hardware was given, but this is truestep's CPU emulator" in run.output


def test_a_target_python_without_poptorch_is_an_error(tmp_path):
    run = run_suites(tmp_path, *ONE_CASE, f"--target-python={sys.executable}")
    assert run.status == 1
    assert "has no poptorch, but --target-python was given" in run.output


@pytest.mark.slow
def test_an_operator_that_poptorch_lacks_makes_a_case_unsupported(tmp_path):
    chosen = ("--truestep-level=full", "-k", "test_gradients and kernel_")
    run = run_suites(tmp_path, "--target=ipu:single", *chosen)
    found = {case["workload"]: (case["outcome"], case["reason"]) for case in run.cases}
    assert (run.status, found.pop("kernel_decoder")[0]) == (0, "passed")
    assert found["kernel_experts"] == ("unsupported", "PopTorch has no aten::index_add")
    assert found["kernel_vision"][0] == "unsupported"
    assert "aten::upsample_bilinear2d" in found["kernel_vision"][1]


@pytest.mark.parametrize(
    ("devices", "judged"),
    [(1, {"single", "replicated"}), *((n, {"single", "pipelined", "replicated"}) for n in (2, 8))],
)
def test_each_configuration_that_the_devices_allow_is_judged(tmp_path, devices, judged):
    chosen = ("-k", "test_gradients and fp32 and not bert or test_masks_hold")
    run = run_suites(tmp_path, "--target=ipu", f"--target-option=devices={devices}", *chosen)
    assert run.status == 0, run.output
    assert {case["config"] for case in run.cases if case["outcome"] == "passed"} == judged
    assert ("it needs 2 devices, and there is 1" in run.output) == (devices == 1)


def test_on_one_device_the_pipelines_share_is_built_once(tmp_path):
    plan = run_suites(tmp_path, "--target=ipu", "--target-option=devices=1", "--truestep-plan")
    assert "test_gradients[ipu:single-bert-" in plan.output
    assert "[ipu:replicated-bert" not in plan.output


@pytest.mark.slow
def test_a_benchmark_that_cannot_fit_is_named(tmp_path):
    chosen = ("--truestep-level=full", "-k", "test_size and gpt2_base")
    (case,) = run_suites(tmp_path, "--target=ipu", *chosen).cases
    assert (case["config"], case["outcome"]) == ("single", "unsupported")
    assert "1,424 MiB on IPU 0, which has 897" in case["reason"]
    plan = run_suites(
        tmp_path, "--target=ipu", "--target-option=ipus=4", "--truestep-plan", *chosen
    )
    assert "test_size[ipu:pipelined-gpt2_base" in plan.output


def test_four_ipus_and_four_replicas(tmp_path):
    arguments = ("--target-option=ipus=4", "--target-ranks=4", "--workload=gpt")
    run = run_suites(tmp_path, "--target=ipu", *arguments, "-k", "test_gradients and fp32")
    assert set(run.verdicts.values()) == {"passed"}
    assert "IPU 1: blocks.0 > IPU 2: blocks.1 > IPU 0: norm" in run.output


@pytest.mark.parametrize(
    ("present", "name", "hardware"), [(True, "hardware", True), (False, "ipu_model", False)]
)
def test_a_real_poptorch_is_preferred(tmp_path, present, name, hardware):
    # The emulator under poptorch's name shows which way the choice goes, and no more.
    (tmp_path / "poptorch.py").write_text(
        f"from truestep_ipu.emulator import *\nipuHardwareIsAvailable = lambda: {present}\n"
        "ipuHardwareVersion = lambda: 2\n"
    )
    chosen = ("--target=ipu:single", "-k", "test_gradients and gpt-fp32")
    run = run_suites(tmp_path, *chosen, env=environment(tmp_path))
    (target,) = run.results["targets"]
    assert (run.status, target["backend"], target["hardware"]) == (0, name, hardware)


@pytest.fixture
def describe(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    backend.load.cache_clear()
    yield lambda asked: backend.describe(Site({"backend": asked}))
    backend.load.cache_clear()


def test_signs_of_the_sdk_stop_the_emulator_unless_it_is_asked_for(describe, monkeypatch, tmp_path):
    assert describe("auto").name == "emulator"
    with pytest.raises(SetupError, match="backend=hardware was asked for"):
        describe("hardware")
    (tmp_path / "gc-monitor").touch(0o755)
    with pytest.raises(SetupError, match=r"gc-monitor is on PATH.*--target-python"):
        describe("auto")
    monkeypatch.setenv("POPLAR_SDK_ENABLED", "/sdk")
    with pytest.raises(SetupError, match="POPLAR_SDK_ENABLED is set"):
        describe("auto")
    assert describe("emulator").name == "emulator"


def test_a_broken_poptorch_is_an_error(describe, tmp_path):
    (tmp_path / "poptorch.py").write_text("raise ImportError('libpoplar.so: not found')")
    with pytest.raises(SetupError, match=r"fails to import \(libpoplar.so"):
        describe("auto")
