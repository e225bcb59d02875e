"""The `deepspeed` target, on the real engine. CI also runs its whole quick level."""

import sys

import pytest
from driving import environment, run_suites
from environments import interpreter

ON_EACH_RANK = """
import os
if "LOCAL_RANK" in os.environ:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed, torch
"""
WITH_ONEBIT = f"""{ON_EACH_RANK}
    from deepspeed.runtime.fp16.onebit import OnebitAdam, OnebitLamb
"""
STOCK_LOAD = f"""{WITH_ONEBIT}
    OnebitAdam.load_state_dict = OnebitLamb.load_state_dict = torch.optim.Optimizer.load_state_dict
"""
SPOILT_MASK = f"""{WITH_ONEBIT}
    step = OnebitLamb.step
    def spoilt(self, *args, **kwargs):
        self.param_groups[0].get("exp_avg_mask", torch.ones(2))[1] = 1
        return step(self, *args, **kwargs)
    OnebitLamb.step = spoilt
"""
COUNTING_GROUPS = f"""{ON_EACH_RANK}
    initialize = deepspeed.initialize
    def counting(*args, **kwargs):
        engine = initialize(*args, **kwargs)
        with open(__file__ + os.environ["LOCAL_RANK"], "a") as file:
            print(torch.distributed.get_pg_count(), file=file)
        return engine
    deepspeed.initialize = counting
"""


def release(version):
    return f"--target-python={interpreter('deepspeed-env', sys.executable, version)}"


@pytest.mark.environment
def test_a_released_fault_is_found_and_explained(tmp_path):
    arguments = ("--target=deepspeed:zero2", release("0.18.2"))
    run = run_suites(tmp_path, *arguments, "-k", "test_gradients and gpt-fp32 and not loop")
    (case,) = run.cases
    assert case["outcome"] == "failed"
    assert "it equals the last micro-batch's gradient alone" in case["reason"]


def test_without_the_one_bit_optimizers_the_reason_names_their_release(tmp_path):
    run = run_suites(tmp_path, "--target=deepspeed:zero0", "-k", "onebit")
    assert [case["outcome"] for case in run.cases] == ["unsupported"] * 8
    assert "the last release with them is 0.19.6" in run.cases[0]["reason"]


@pytest.mark.environment
def test_scenario_b_fails_with_torchs_own_load_state_dict(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STOCK_LOAD)
    arguments = ("--target=deepspeed:zero0", release("0.19.6"), "-k", "onebit")
    run = run_suites(tmp_path, *arguments, env=environment(tmp_path))
    for kind in ("lamb", "adam"):
        outcomes = {
            c["id"].split("::test_")[1].split("[")[0]: c["outcome"]
            for c in run.cases
            if kind in c["id"]
        }
        assert outcomes == {
            "a_save_leaves_the_mask_unchanged": "passed",
            "momentum_is_zero_exactly_outside_the_mask": "passed",
            "the_new_runs_mask_stays": "failed",
            "a_later_freeze_step_returns_to_warm_up": "failed",
        }
    assert "numpy packs the bits" in run.output


@pytest.mark.environment
def test_scenario_b_fails_if_the_optimizer_changes_the_mask(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPOILT_MASK)
    arguments = (
        "--target=deepspeed:zero0",
        release("0.19.6"),
        "-k",
        "lamb and (a_save or zero_exactly)",
    )
    run = run_suites(tmp_path, *arguments, env=environment(tmp_path))
    assert [finding["stage"] for case in run.cases for finding in case["findings"][:1]] == [
        "save",
        "mask",
    ]


@pytest.mark.verify
def test_a_model_may_ask_a_pruned_weight_for_its_type(tmp_path):
    chosen = "test_masks_hold and branching and fp16"
    run = run_suites(tmp_path, "--target=deepspeed:zero2", "--truestep-level=full", "-k", chosen)
    assert set(run.verdicts.values()) == {"passed"}, run.output


@pytest.mark.slow
@pytest.mark.parametrize("config", ["pipeline", "autotp"])
def test_a_later_engine_starts_no_new_process_group(tmp_path, config):
    (tmp_path / "sitecustomize.py").write_text(COUNTING_GROUPS)
    arguments = (f"--target=deepspeed:{config}", "-k", "test_gradients and gpt-fp32")
    run = run_suites(tmp_path, *arguments, env=environment(tmp_path, cold=True))
    counts = (tmp_path / "sitecustomize.py0").read_text().split()
    assert (run.status, len(counts) > 1, len(set(counts))) == (0, True, 1), (counts, run.output)
