"""The `cpu` and `gpu` targets. Nothing here needs a GPU."""

import runpy
import warnings

import pytest
import torch
import torch._functorch.config
from driving import ROOT, environment, run_suites

from truestep import Context, Progress, RunSpec, Unsupported
from truestep.workloads.awkward import Awkward, Branching
from truestep.workloads.gpt import Gpt
from truestep_torch import plugin
from truestep_torch.cuda import CudaTrainer
from truestep_torch.trainer import TorchTrainer


def build(folder, config, workload, spec, trainer=TorchTrainer):
    options = {"compiler": "aot_eager_decomp_partition", "deterministic": "on"}
    context = Context(config, options, workload, workload.batch(spec, 0), 0, folder, folder)
    return trainer(workload.build(spec), spec, context)


def train(trainer, *indices):
    for index in indices:
        trainer.step(trainer.context.workload.batch(trainer.spec, index))


def test_gpu_without_a_gpu_points_to_cpu(tmp_path):
    hidden = environment(CUDA_VISIBLE_DEVICES="")
    run = run_suites(tmp_path, "--target=gpu:eager", "-k", "test_gradients", env=hidden)
    assert run.status != 0
    assert "use --target cpu" in run.output
    assert "passed" not in run.verdicts.values()


def test_more_ranks_than_gpus_is_unsupported(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(Unsupported, match="this node has 1; --target-ranks 1"):
        build(tmp_path, "ddp", Gpt(), RunSpec("gpt"), CudaTrainer)


@pytest.mark.parametrize(
    ("config", "variants"), [("compile", ()), ("fsdp2", ()), ("eager", (("format", "dcp"),))]
)
def test_an_old_torch_is_unsupported(tmp_path, monkeypatch, config, variants):
    monkeypatch.setattr(torch, "__version__", "2.4.0+cpu")
    with pytest.raises(Unsupported, match=r"needs torch 2\.\d or later"):
        build(tmp_path, config, Gpt(), RunSpec("gpt", variants=variants))


def test_bit_exactness_is_claimed_only_with_deterministic_kernels():
    eager = plugin.GPU.configs[0]
    assert eager.has("bit_exact")
    assert plugin.truestep_adapt_config(eager, {"deterministic": "on"}, 2).has("bit_exact")
    assert not plugin.truestep_adapt_config(eager, {"deterministic": "off"}, 2).has("bit_exact")


@pytest.mark.slow
def test_compile_proves_what_its_graphs_did(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def activity(spec):
        trainer = build(tmp_path, "compile", Awkward(), spec)
        train(trainer, 0, 1)
        trainer.close()
        return trainer.activity()

    spec = RunSpec("awkward")
    assert activity(spec) == {"compilation of every pass": 2, "recompute": 0}
    assert activity(spec.replace(recompute=True))["recompute"] > 0
    with torch.compiler.set_stance("fail_on_recompile"):  # a warm worker reuses its graphs
        assert activity(spec.with_other_weights())["compilation of every pass"] == 2
    with torch.compiler.set_stance("force_eager"):
        assert activity(spec.replace(recompute=True)) == {
            "compilation of every pass": 0,
            "recompute": 0,
        }


@pytest.mark.parametrize(("saved_after", "trained_on"), [(0, 1), (1, 0)])
def test_a_distributed_checkpoint_replaces_all_optimizer_state(tmp_path, saved_after, trained_on):
    """Only even batches use the layer `sometimes`, so one side has no state for it."""
    spec = RunSpec("branching", optimizer="adamw").with_variant("format", "dcp")
    saving, loading = (build(tmp_path, "eager", Branching(), spec) for _ in range(2))
    train(saving, saved_after)
    train(loading, trained_on)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        loading.load(saving.save(tmp_path, Progress(1, 1)), weights_only=False)
    torch.testing.assert_close(loading.optimizer_state(), saving.optimizer_state(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_suites_find_the_new_dropout_mask_of_a_memory_budget(tmp_path):
    chosen = "test_on_equals_off and dropout"
    run = run_suites(tmp_path, "--target=cpu:compile", "--truestep-level=full", "-k", chosen)
    assert run.case("memory_budget")["outcome"] == "known", run.output
    assert run.case("dropout-vs")["outcome"] == "passed"


@pytest.mark.slow
def test_fsdp2_reshards_and_the_suites_find_the_hidden_step(tmp_path):
    chosen = "another_number_of_ranks or before_the_first_step and dropout and reentrant"
    run = run_suites(tmp_path, "--target=cpu:fsdp2", "--truestep-level=full", "-k", chosen)
    assert run.case("another_number_of_ranks")["outcome"] == "passed", run.output
    hidden_step = run.case("before_the_first_step")
    assert hidden_step["outcome"] == "known"
    assert {"save", "update"} <= {finding["stage"] for finding in hidden_step["findings"]}


@pytest.mark.slow
def test_a_kernel_that_shards_lack_is_unsupported(tmp_path):
    chosen = "test_updates and update.fused"
    run = run_suites(tmp_path, "--target=cpu:fsdp2", "--truestep-level=full", "-k", chosen)
    assert run.case("adamw")["outcome"] == "passed", run.output
    assert run.case("momentum")["outcome"] == "unsupported"
    assert "there is no fused momentum here" in run.case("momentum")["reason"]


@pytest.mark.slow
def test_batchnorms_known_failure_holds_over_several_calls_of_a_pipeline(tmp_path):
    chosen = "test_buffers and recompute and calls"
    run = run_suites(tmp_path, "--target=cpu:pipeline", "--truestep-level=full", "-k", chosen)
    assert run.case("test_buffers")["outcome"] == "known", run.output


@pytest.mark.parametrize("script", ["torch_compile_budget_dropout", "torch_dcp_hidden_step"])
def test_a_script_shows_the_fault_without_truestep(script, capsys):
    with torch._functorch.config.patch(activation_memory_budget=1.0):
        runpy.run_path(f"{ROOT}/examples/faults/{script}.py")
    assert capsys.readouterr().out.splitlines()[-1].startswith("FAULT")
