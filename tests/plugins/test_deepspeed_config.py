"""A user's DeepSpeed config is judged as what it says, or the run is not green."""

import json
import re

import pytest
import torch
from driving import command, environment, run_suites

from truestep import RunSpec, SetupError, Site
from truestep.runs.planning.selection import _configs
from truestep_deepspeed import keys
from truestep_deepspeed.declared import declare
from truestep_deepspeed.plugin import DEEPSPEED, truestep_configs
from truestep_deepspeed.settings import engine_config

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


@pytest.fixture
def configs(tmp_path):
    def read(config):
        path = tmp_path / "ds_config.json"
        text = config if isinstance(config, str) else json.dumps(config)
        path.write_text(text, encoding="utf-8-sig")
        return truestep_configs({"config": str(path)}, 2)

    return read


def for_engine(config):
    return engine_config(config.data["config"], RunSpec(**config.fixed), [100, 60])


@pytest.mark.slow
def test_the_users_own_config_is_judged_and_its_gap_is_not_green(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(WITH_AUTO))
    chosen = "(test_gradients or test_updates) and gpt- and not loop and not checkpointing"
    run = run_suites(tmp_path, "--target=deepspeed", "--target-option=config=ds.json", "-k", chosen)
    assert {case["outcome"] for case in run.cases} <= {"passed", "known"}, run.output
    for name in ("user-gpt-fp32", "user_bf16-gpt-bf16", "user_fp16-gpt-fp16"):
        assert any(f"test_updates[deepspeed:{name}-adamw" in case["id"] for case in run.cases)
    assert run.status == 1
    assert "zero_optimization.zero_quantized_gradients" in run.output
    for line in (
        "scaled to the workload: reduce_bucket_size 500000000 -> 50% of its parameters",
        "scaled to the workload: warmup_num_steps 500 -> 2",
        "left out, since it bears on no result: wandb",
    ):
        assert line in run.output
        assert any(note.startswith(line) for note in run.results["targets"][0]["notes"])


def test_what_the_file_sets_reaches_the_engine(configs):
    (user,) = configs(
        """{
        "train_batch_size": 48, // as in the paper
        train_micro_batch_size_per_gpu: 8
        # DeepSpeed's typed sections convert these.
        "bfloat16": {"enabled": "true"},
        "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.9, 0.95],}},
        "zero_optimization": {"stage": "2", "reduce_scatter": false, "reduce_bucket_size": 5e8,
                              "stage3_max_reuse_distance": 0},
        }"""
    )
    config = for_engine(user)
    assert config["optimizer"]["params"] == {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8}
    assert (config["gradient_accumulation_steps"], config["gradient_clipping"]) == (3, 1.0)
    assert (config["bf16"], config["fp16"]) == ({"enabled": True}, {"enabled": False})
    zero = {"stage": 2, "reduce_scatter": False, "reduce_bucket_size": 80, "max_reuse_distance": 0}
    assert zero.items() <= config["zero_optimization"].items()
    assert not user.unjudged


def test_a_decaying_schedule_has_its_own_default_rate(configs):
    (user,) = configs(
        {
            "optimizer": {"type": "AdamW", "params": {"lr": 0.5}},
            "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 99}},
        }
    )
    assert for_engine(user)["scheduler"]["params"]["warmup_max_lr"] == 1e-3


def test_an_open_stage_is_every_stage_even_under_the_name_user(configs):
    found = configs({"zero_optimization": {"stage": "auto"}})
    assert [for_engine(c)["zero_optimization"]["stage"] for c in found] == [0, 1, 2, 3]
    assert any("every stage is tried" in note for note in found[0].notes)
    assert _configs(DEEPSPEED, found, ["user"], "quick") == found
    assert _configs(DEEPSPEED, found, ["user_zero2"], "quick") == [found[2]]


def test_a_plan_says_what_becomes_of_the_file(tmp_path):
    config = {"zero_optimization": {"stage": "auto"}, "optimizer": {"type": "Lamb"}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    words = ("--plan", "--target=deepspeed", "--target-option=config=ds.json")
    output = command(tmp_path, "truestep", "run", *words).output
    assert "every stage is tried" in output
    assert "will not be judged: deepspeed.optimizer" in output


def test_an_open_offload_is_tried_on_and_off(configs):
    auto = {"device": "auto"}
    found = configs(
        {"zero_optimization": {"stage": 2, "offload_optimizer": auto, "offload_param": auto}}
    )
    zeros = [for_engine(config)["zero_optimization"] for config in found]
    assert [(z["offload_optimizer"]["device"], z["offload_param"]["device"]) for z in zeros] == [
        ("none", "none"),
        ("cpu", "none"),
    ]


@pytest.mark.parametrize(
    ("bf16", "fp16", "pinned"),
    [
        ("auto", False, [None, "bf16"]),
        (False, "auto", [None, "fp16"]),
        ("auto", "auto", [None, "bf16", "fp16"]),
        (True, "auto", ["bf16"]),
        (False, False, ["fp32"]),
    ],
)
def test_an_open_precision_has_a_configuration_of_its_own(configs, bf16, fp16, pinned):
    found = configs({"bf16": {"enabled": bf16}, "fp16": {"enabled": fp16}})
    assert [config.fixed.get("precision") for config in found] == pinned


def adamw(**params):
    return {"optimizer": {"type": "AdamW", "params": params}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"optimizer": {"type": "Lamb"}}, "optimizer"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer"),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}},
            "optimizer",
        ),
        (adamw(bias_correction=False), "optimizer.params.bias_correction"),
        (adamw(fp32_optimizer_states=False), "optimizer.params.fp32_optimizer_states"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, "optimizer.params.nesterov"),
        ({"scheduler": {"type": "StepLR"}}, "scheduler"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [1, 2]}}}, "scheduler"),
        ({"torch_autocast": {"enabled": True}}, "torch_autocast"),
        ({"torch_autocast": {"enabled": "auto"}}, "torch_autocast"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op"),
        ({"fp16": {"enabled": "auto", "auto_cast": True}}, "fp16.auto_cast"),
        ({"zero_optimization": {"zenflow": {}}}, "zero_optimization.zenflow"),
        (
            {"zero_optimization": {"offload_param": {"device": "nvme"}}},
            "zero_optimization.offload_param.device",
        ),
        ({"checkpoint": {"load_universal": True}}, "checkpoint.load_universal"),
        ({"of_a_later_release": False}, "of_a_later_release"),
        ({"data_types": {"novel": {"enabled": False}}}, "data_types.novel"),
    ],
)
def test_a_setting_that_is_not_run_is_a_gap(configs, config, named):
    assert {tuple(each.unjudged) for each in configs(config)} == {(named,)}


def test_keys_that_are_switched_off_are_listed_and_are_no_gap(configs):
    (user,) = configs(
        {
            "torch_autocast": {"enabled": False, "dtype": "bf16"},
            "tensor_parallel": {"autotp_size": 1},
            "fp16": {"enabled": False, "auto_cast": True},
            "wall_clock_breakdown": False,
            "managed_gradient_accumulation": False,
            "zero_force_ds_cpu_optimizer": True,
            "zero_optimization": {"zero_quantized_weights": False, "compute_grad_norm": False},
        }
    )
    assert not user.unjudged
    for key in (
        *("torch_autocast", "tensor_parallel", "auto_cast", "wall_clock_breakdown"),
        *("managed_gradient_accumulation", "zero_force_ds", "zero_quantized_weights"),
    ):
        assert any(key in note for note in user.notes), key
    assert for_engine(user)["zero_optimization"]["compute_grad_norm"] is False
    assert for_engine(user)["managed_gradient_accumulation"] is False
    assert "loop" not in user.variants


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ('{"fp16": {"enabled": true}\n]', "line 2"),
        ('{"fp16": {}} /* never closed', ""),
        ("[]", "one JSON object"),
        ("[" * 99_999, "nested too deeply"),
        ('{"bf16": {"enabled": true, "enabled": false}}', "enabled is given twice"),
        (
            {"zero_optimisation": {"stage": 2}},
            "'zero_optimisation'; did you mean 'zero_optimization'",
        ),
        ({"Zero_Optimization": {"stage": 3}}, "did you mean 'zero_optimization'"),
        ({"data_types": {"grad_acum_dtype": "fp32"}}, "data_types.grad_acum_dtype"),
        ({"optimizer": {"type": "AdamW", "param": {}}}, "did you mean 'params'"),
        ({"optimizer": {"type": "AdamW "}}, 'optimizer.type is "AdamW "; give a name'),
        (adamw(weight_decy=0), "did you mean 'weight_decay'"),
        ({"overlap_comm": True}, "belongs in zero_optimization"),
        ({"fp16": {"gradient_clipping": 1}}, "belongs at the top level"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "Linear"}}}, "ignores"),
        ({"bf16": "auto"}, 'such as {"enabled": "auto"}'),
        ({"fp16": {"enabled": "maybe"}}, "give true, false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "enable one"),
        ({"zero_optimization": {"stage": 4}}, "give 0 to 3"),
        ({"gradient_clipping": "1,0"}, "or a number"),
        ({"train_batch_size": 12, "train_micro_batch_size_per_gpu": 4}, "does not divide"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "any number of ranks"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_config_is_refused_with_the_cure(configs, config, says):
    with pytest.raises(SetupError, match=f"ds_config.json.*{re.escape(says)}"):
        configs(config)


@pytest.mark.parametrize("value", ["lots", "500MB", "5e8", "", None, True, [1], {}, 1.5, -1])
def test_a_size_that_is_no_number_is_refused_as_the_file_is_read(configs, value):
    with pytest.raises(SetupError, match=r"zero_optimization.reduce_bucket_size is .* whole"):
        configs({"zero_optimization": {"stage": 2, "reduce_bucket_size": value}})


@pytest.mark.parametrize(
    "name",
    [
        "zero_optimization.stage3_max_live_parameters",
        "zero_optimization.offload_optimizer.ratio",
        "fp16.hysteresis",
        "steps_per_print",
        "scheduler.params.decay_lr_rate",
    ],
)
def test_so_is_any_other_number(configs, name):
    config = "many"
    for key in reversed(name.split(".")):
        config = {key: config}
    with pytest.raises(SetupError, match=f'{name} is "many"'):
        configs(config)


@pytest.mark.parametrize("value", [5e8, 200, "200", "auto"])
def test_a_size_that_deepspeed_takes_is_taken(configs, value):
    assert configs({"zero_optimization": {"stage": 2, "reduce_bucket_size": value}})


@pytest.fixture
def preflight(configs, monkeypatch):
    from truestep_deepspeed.trainer import DeepSpeedTrainer

    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("LOCAL_SIZE", "1")
    return lambda config: DeepSpeedTrainer.backend(
        Site({"accelerator": "cpu"}, data={c.name: c.data for c in configs(config)})
    )


@pytest.mark.slow
def test_deepspeeds_own_parser_has_the_last_word(preflight):
    assert preflight(WITH_AUTO).name == "cpu_accelerator"
    masters = {"enabled": True, "bf16_master_weights_and_grads": True}
    assert preflight({"bf16": masters, "zero_optimization": {"stage": "auto"}})
    for config, says in [
        ({"bf16": masters}, "only supported with ZeRO"),
        ({"zero_optimization": {"overlap_comm": "soon"}}, "overlap_comm: Input should be"),
        ({"tensorboard": {"enabld": True}}, "enabld"),
        ({"amp": {"enabled": False}}, "has been removed"),
        ({"communication_data_type": "fp8"}, "communication_data_type"),
        ({"optimizer": {"type": "sgd"}}, "no optimizer 'sgd'"),
        ({"scheduler": {"type": "Warmup"}}, "no scheduler 'Warmup'"),
        ({"scheduler": {"type": "WarmupCosineLR"}}, "total_num_steps"),
    ]:
        with pytest.raises(SetupError, match=f"DeepSpeed .* refuses .*ds_config.json: .*{says}"):
            preflight(config)


@pytest.mark.slow
def test_the_cpu_accelerator_leaves_a_users_function_to_the_compiler(preflight):
    preflight(WITH_AUTO)
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    assert doubled(torch.ones(1)) == 2
    assert len(graphs) == 1


@pytest.mark.slow
def test_every_key_that_deepspeed_reads_is_sorted(preflight):
    import deepspeed

    class Watched(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

    asked = set()
    parsed = deepspeed.DeepSpeedConfig(Watched(train_batch_size=1))
    assert len(asked) > 40
    assert asked - {"bfloat16"} <= set(keys.TOP)
    offload = deepspeed.runtime.zero.offload_config
    zero = keys.TOP["zero_optimization"]
    for model, table in [
        (type(parsed.zero_config), zero),
        (type(parsed.float16_config), keys.TOP["fp16"]),
        (type(parsed.bfloat16_config), keys.TOP["bf16"]),
        (offload.DeepSpeedZeroOffloadParamConfig, zero["offload_param"]),
        (offload.DeepSpeedZeroOffloadOptimizerConfig, zero["offload_optimizer"]),
    ]:
        names = {n for name, f in model.model_fields.items() for n in (name, f.alias or name)}
        assert names <= set(table)


@pytest.mark.parametrize(
    ("config", "declared"),
    [
        ({}, ("fp32", "bf16", "bf16")),
        ({"data_types": {"buffer_dtype": "torch.bfloat16"}}, ("bf16", "bf16", "bf16")),
        ({"data_types": {"grad_accum_dtype": "float32"}}, ("fp32", "fp32", "bf16")),
        ({"communication_data_type": "FP32"}, ("fp32", "bf16", "fp32")),
    ],
)
def test_declarations_come_from_the_config_alone(config, declared):
    numerics = declare(config, "bf16", is_pipeline=False)
    assert (numerics.buffers, numerics.accumulation, numerics.reduction) == declared


ROUNDS_BUFFERS = """
import os
if "LOCAL_RANK" in os.environ:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    initialize = deepspeed.initialize
    deepspeed.initialize = lambda model, **more: initialize(model=model.bfloat16(), **more)
"""


@pytest.mark.slow
def test_an_engine_that_rounds_buffers_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ROUNDS_BUFFERS)
    arguments = ("--target=deepspeed:zero2", "-k", "test_buffers and bf16")
    (case,) = run_suites(tmp_path, *arguments, env=environment(tmp_path)).cases
    assert case["outcome"] == "failed"
    assert "stem.frequencies" in [finding["tensor"] for finding in case["findings"]]
