"""`hf:` models are shrunk by general rules, and judged whole."""

import dataclasses
import json
import runpy

import pytest
import torch
import transformers
from driving import ROOT
from in_process import Bench

from truestep import RunSpec
from truestep.errors import SetupError
from truestep.protocol.requests import Survey
from truestep.results.storage.known import read_known_failures
from truestep.runs.planning.own_models import OwnModel, as_stored
from truestep.worker.survey import survey
from truestep.workloads.base import open_workload
from truestep.workloads.pretrained.shrink import Sizes, shrunk

FAULTS = ROOT / "examples" / "faults"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def surveyed(bench, text):
    model = OwnModel(f"hf:{text}", "model", bench.folder)
    return survey(bench.rank, Survey(model.unsurveyed(bench.folder)))


def findings(bench, info, fault=None):
    trace = bench.train(RunSpec("model"), fault, workload=info, steps=1, tape=True)
    return {finding.tensor for finding in bench.compare("gradients", trace).findings}


@pytest.mark.parametrize(
    ("model_type", "model_class", "deep_inside"),
    [
        ("mixtral", "MixtralForCausalLM", "experts"),
        ("qwen3_moe", "Qwen3MoeForCausalLM", "experts"),
        ("deepseek_v3", "DeepseekV3ForCausalLM", "experts"),  # its first layers are dense
        ("jamba", "JambaForCausalLM", "self_attn"),  # one layer in eight
        ("whisper", "WhisperForConditionalGeneration", "encoder.conv1"),
        ("wav2vec2", "Wav2Vec2ForCTC", "conv_layers.0"),
        ("voxtral", "VoxtralForConditionalGeneration", "audio_tower.conv1"),
        ("llava", "LlavaForConditionalGeneration", "patch_embedding"),
        ("swin", "SwinForImageClassification", "downsample"),
    ],
)
def test_the_whole_model_is_judged(bench, model_type, model_class, deep_inside):
    info = surveyed(bench, f"{model_type}:shrunk")
    assert model_class in info.remarks[0]
    assert info.parameters < 200_000
    assert findings(bench, info) == set()
    assert any(deep_inside in name for name in findings(bench, info, "one_percent"))


def test_a_folder_is_loaded_with_its_weights_and_its_class(bench):
    config = shrunk(transformers.BartConfig(), Sizes())
    saved = transformers.BartForSequenceClassification(config)
    saved.save_pretrained(bench.folder / "saved")
    info = surveyed(bench, "saved")
    assert "BartForSequenceClassification" in info.remarks[0]
    loaded = open_workload(info).build(RunSpec("model"))
    assert all(map(torch.equal, saved.parameters(), loaded.parameters()))
    assert findings(bench, info) == set()


def test_rotary_settings_and_token_ids_follow_the_sizes():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    small = shrunk(transformers.Phi3Config(rope_parameters=rope), Sizes())
    assert small.rope_parameters["long_factor"] == [2.0] * 4
    assert max(small.pad_token_id, small.eos_token_id) < small.vocab_size


def test_a_network_with_a_factor_on_its_widths_is_narrowed_by_that():
    small = shrunk(transformers.EfficientNetConfig(), Sizes())
    model = transformers.EfficientNetForImageClassification(small)
    assert model.num_parameters() < 500_000
    assert model(torch.randn(2, 3, 64, 64)).logits.shape == (2, 2)


def test_the_known_failures_of_transformers_excuse_one_function_and_no_more(bench):
    known = read_known_failures(FAULTS / "transformers.toml")
    info = surveyed(bench, "yoso:shrunk")
    trace = bench.train(RunSpec("model"), "one_percent", workload=info, steps=1)
    found = bench.compare("gradients", trace).findings
    excused = [f.tensor for f in found if any(entry.expects(f) for entry in known)]
    assert (excused, len(found) > 10) == (["YosoCumulation"], True)


def test_a_model_that_cannot_be_shrunk_is_refused_with_the_cause(bench):
    (bench.folder / "odd").mkdir()
    config = {"model_type": "llama", "hidden_act": "no_such_activation"}
    (bench.folder / "odd" / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"cannot be shrunk.*no_such_activation.*FILE:FUNCTION"):
        surveyed(bench, "odd:shrunk")


@pytest.mark.parametrize(
    ("model_type", "parameters", "loss"),
    [("whisper", 40928, 4.788916), ("gemma2", 18720, 4.850392), ("resnet", 3338, 0.702799)],
)
def test_what_the_first_release_stored_is_rebuilt_as_it_was(bench, model_type, parameters, loss):
    """The figures are those that commit 0398580 gives."""
    today = surveyed(bench, f"{model_type}:shrunk")
    arguments = {"name": "/another/machine", "shrink": True, "smooth": True}
    stored = dataclasses.replace(today, arguments=json.dumps(arguments))
    workload, spec = open_workload(as_stored(today, stored)), RunSpec("model")
    model = workload.build(spec)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model(workload.batch(spec, 0).inputs).item() == pytest.approx(loss, rel=1e-5)
    assert as_stored(today, today) == today


@pytest.mark.parametrize("script", sorted(p.name for p in FAULTS.glob("transformers_*.py")))
def test_each_script_shows_its_fault(script, capsys):
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(FAULTS / script))
    assert "FAULT" in capsys.readouterr().out
