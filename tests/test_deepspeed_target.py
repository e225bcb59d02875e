"""The `deepspeed` target, on the real engine. CI also runs its whole quick level."""

import json
import sys

import pytest
from driving import environment, run_suites
from environments import interpreter

from truestep import RunSpec, SetupError
from truestep_deepspeed.settings import engine_config
from truestep_deepspeed.user_config import read_user_config

# As transformers' documentation has it, with the parts that teams add.
WITH_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {
            "lr": "auto",
            "betas": "auto",
            "eps": 1e-7,
            "weight_decay": "auto",
            "torch_adam": True,
        },
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {
            "warmup_min_lr": 1e-4,
            "warmup_max_lr": "auto",
            "warmup_num_steps": 500,
            "total_num_steps": "auto",
        },
    },
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 5e8,
        "stage3_prefetch_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "zero_quantized_gradients": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "wandb": {"enabled": True},
}


ON_EACH_RANK = """
import os
if "LOCAL_RANK" in os.environ:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import torch
    from deepspeed.runtime.fp16.onebit import OnebitAdam, OnebitLamb
"""
STOCK_LOAD = f"""{ON_EACH_RANK}
    OnebitAdam.load_state_dict = OnebitLamb.load_state_dict = torch.optim.Optimizer.load_state_dict
"""
SPOILT_MASK = f"""{ON_EACH_RANK}
    step = OnebitLamb.step
    def spoilt(self, *args, **kwargs):
        self.param_groups[0].get("exp_avg_mask", torch.ones(2))[1] = 1
        return step(self, *args, **kwargs)
    OnebitLamb.step = spoilt
"""


def release(version):
    return f"--target-python={interpreter('deepspeed-env', sys.executable, version)}"


def mirrored(tmp_path, config, ranks=2):
    path = tmp_path / "ds_config.json"
    path.write_text(config if isinstance(config, str) else json.dumps(config), encoding="utf-8-sig")
    return read_user_config(path, ranks)


@pytest.mark.slow
def test_the_users_own_config_is_judged(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(WITH_AUTO))
    chosen = (
        "(test_gradients or test_updates or continues) and (gpt- or gpt_unit or probe) and not loop"
    )
    run = run_suites(tmp_path, "--target=deepspeed", "--target-option=config=ds.json", "-k", chosen)
    assert run.status == 0, run.output
    assert {case["config"] for case in run.cases} == {"user"}
    passed = [case["id"] for case in run.cases if case["outcome"] == "passed"]
    assert all("-adamw" in case for case in passed)
    for precision in ("fp32", "bf16", "fp16"):
        assert any("test_updates" in case and precision in case for case in passed)
    for line in (
        "scaled to the workload: reduce_bucket_size 500000000.0 -> 50% of its parameters",
        "scaled to the workload: warmup_num_steps 500 -> 2",
        "NOT JUDGED, and left out: zero_optimization.zero_quantized_gradients = true",
        "left out, since it only reports: wandb",
    ):
        assert line in run.output
        assert any(note.startswith(line) for note in run.results["targets"][0]["notes"])
    assert "CPU accelerator with gloo: the real engine, but no GPU" in run.output.splitlines()[-1]


def test_what_the_file_sets_reaches_the_engine(tmp_path):
    user = mirrored(
        tmp_path,
        {
            "train_batch_size": 48,
            "train_micro_batch_size_per_gpu": 8,
            "bf16": {"enabled": True},
            "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.9, 0.95]}},
            "zero_optimization": {"stage": 2, "round_robin_gradients": True},
        },
    )
    config = engine_config(user.config, RunSpec(**user.fixed), [100, 60])
    assert config["optimizer"]["params"] == {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8}
    assert (config["gradient_accumulation_steps"], config["gradient_clipping"]) == (3, 1.0)
    assert (config["bf16"], config["fp16"]) == ({"enabled": True}, {"enabled": False})
    assert config["zero_optimization"]["round_robin_gradients"]
    assert config["zero_optimization"]["reduce_bucket_size"] == 80


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"optimizer": {"type": "Lion"}}, "optimizer"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "optimizer"),
        ({"optimizer": {"type": "AdamW", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, "nesterov"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler"),
        ({"torch_autocast": {"enabled": True}}, "torch_autocast"),
        ({"Zero_Optimization": {"stage": 3}}, "Zero_Optimization"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme"),
    ],
)
def test_a_setting_that_cannot_be_mirrored_is_named(tmp_path, config, named):
    (note,) = [note for note in mirrored(tmp_path, config).notes if note.startswith("NOT JUDGED")]
    assert named in note


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ('{"fp16": {"enabled": true},\n}', "line 2: .*no comments or trailing commas"),
        ("[]", "one JSON object"),
        ('{"bf16": {}, "bf16": {}}', "bf16 is given twice"),
        ({"fp16": True}, "give an object"),
        ({"fp16": {"enabled": "yes"}}, "give true, false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "enable one"),
        ({"zero_optimization": {"stage": 4}}, "give 0 to 3"),
        ({"gradient_clipping": "1,0"}, "or a number"),
        ({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}, "does not divide"),
    ],
)
def test_a_wrong_config_is_refused_with_the_cure(tmp_path, config, says):
    with pytest.raises(SetupError, match=f"ds_config.json.*{says}"):
        mirrored(tmp_path, config)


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
